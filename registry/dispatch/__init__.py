"""Ops, kernels, lookup, and the binding of arguments."""
