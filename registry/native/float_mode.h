/* A thread's floating-point mode: how it rounds, and whether it flushes subnormals to zero. */
#ifndef KR_FLOAT_MODE_H
#define KR_FLOAT_MODE_H

#include <fenv.h>

#ifdef FE_DFL_MODE
typedef femode_t kr_float_mode;
#define kr_get_float_mode fegetmode
#define kr_set_float_mode fesetmode
#else /* musl has only the whole environment, which is slower to move */
typedef fenv_t kr_float_mode;
#define kr_get_float_mode fegetenv
#define kr_set_float_mode fesetenv
#endif

#endif
