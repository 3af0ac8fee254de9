"""From a NumPy function to a program: tracing, NumPy's rules, derivatives and outer values."""
