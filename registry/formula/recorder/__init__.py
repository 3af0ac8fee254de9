"""A trace in progress, the values that rules compute with, and the trace that results."""
