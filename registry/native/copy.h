/* Copies between a strided tile and a dense staging buffer. */
#ifndef KR_COPY_H
#define KR_COPY_H

#include "kr/abi.h"

typedef struct {
    char *data;
    kr_i64 row_stride, stride;
} kr_view;

/* May write up to 16 bytes past the dense tile. */
void kr_gather(char *dense, kr_view from, kr_i64 height, kr_i64 width, int size);
void kr_scatter(kr_view to, char *dense, kr_i64 height, kr_i64 width, int size);

#endif
