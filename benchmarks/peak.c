/* Independent multiply-adds in registers, as many as the ISA's units can take. */
typedef float vector __attribute__((vector_size(BYTES)));

__attribute__((visibility("default"))) int spin(long rounds) {
    vector sums[12] = {{0}}, zero = {0};
    for (long i = 0; i < rounds; i++)
#pragma GCC unroll 12
        for (int k = 0; k < 12; k++) __asm__ volatile("vfmadd231ps %1, %1, %0" : "+v"(sums[k]) : "v"(zero));
    return rounds * 12 * 2 * (BYTES / 4);
}
