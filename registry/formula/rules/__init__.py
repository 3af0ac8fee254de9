"""For each NumPy function, the nodes that it records; and for each node, its derivative."""
