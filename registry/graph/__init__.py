"""Graphs of ops: the IR, the passes that rewrite it, and the Plan that runs it."""
