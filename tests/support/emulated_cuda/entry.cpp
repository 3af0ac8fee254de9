/* Compiles the generated file SOURCE for the host, and gives its kernel SYMBOL some scratch memory. */
#include SOURCE

extern "C" int emulated(const arguments *args, const kr_context *) {
    static double scratch[4096];
    const kr_context context = {nullptr, nullptr, scratch, sizeof scratch};
    return SYMBOL(args, &context);
}
