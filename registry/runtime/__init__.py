"""Loading native code, and what the machine offers it: ISAs, threads and GPUs."""
