"""The conformance checker: an op's kernels against its reference, in a process of their own."""
