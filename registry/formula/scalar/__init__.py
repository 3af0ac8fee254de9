"""Tracing a function of scalars, with Python's control flow, for all elements at once."""
