"""From a program or a template to C and CUDA sources, and the compilers for those."""
