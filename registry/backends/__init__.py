"""The places where kernels run, and how compiled code is found and loaded for them.

Each place has a folder of its name. There `backend.py` runs work, as `interface.py` lays down, and
`toolchain.py` compiles it. Code elsewhere knows the host from a device, but no place by name.
"""
