"""The places where kernels run, and how compiled code is found and loaded for them."""
