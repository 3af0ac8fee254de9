"""Convolutions, and the matrix product that shares their kernels."""
