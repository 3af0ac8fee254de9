"""Sizes as symbols, and the index arithmetic of NumPy's views on them."""
