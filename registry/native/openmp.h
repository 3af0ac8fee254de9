/* With OMP_PROC_BIND or the like, an OpenMP runtime pins the thread that loads it to the first of its
 * places, and new threads inherit that. The places together are the cores that it had before. */
#ifndef KR_OPENMP_H
#define KR_OPENMP_H

#include <sched.h>

/* Fills `cores` with those, and returns how many there are. Returns 0 if no runtime has pinned this
 * thread: any other affinity is somebody's choice. */
int kr_cores_before_openmp(cpu_set_t *cores);

#endif
