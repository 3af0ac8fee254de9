"""The processor time of an array formula's first call on CUDA, with an empty cache and no GPU.

Each runs in a process of its own, on a driver that does nothing and reports an H100. Arguments
name the functions to time; the default is all of array_cases.py.
"""

import multiprocessing
import os
import sys
import tempfile
import time

import array_cases
import numpy as np
from launches import install_idle_driver

import registry

FUNCTIONS = {each.__name__: each for each in array_cases.CASES}
GRADIENTS = [name for name in FUNCTIONS if name.endswith(("_norm", "softmax", "cross_entropy"))]


def first_call(name: str, is_gradient: bool) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        install_idle_driver(scratch)
        function = FUNCTIONS[name]
        args = array_cases.arguments(array_cases.CASES[function][1], 2**16)
        args += [np.asarray(function(*args))] if is_gradient else []
        tensors = [registry.asarray(each, "cuda") for each in args]
        os.environ["REGISTRY_CACHE_DIR"] = scratch
        started, op = time.process_time(), registry.transform(function)
        (op.grad if is_gradient else op)(*tensors)
        return time.process_time() - started


if __name__ == "__main__":
    names = sys.argv[1:] or FUNCTIONS
    calls = [(name, False) for name in names] + [(k, True) for k in names if k in GRADIENTS]
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for name, is_gradient in calls:
            seconds = pool.apply(first_call, (name, is_gradient))
            print(f"{name + '.grad' * is_gradient:24}{seconds:5.2f} s", flush=True)
