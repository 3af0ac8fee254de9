"""Runs mutated models in a process of their own, under caps on time and memory.

A case is a number, which decides its model and inputs. It must give a RegistryError, or the same
results with and without the passes.
"""

import faulthandler
import math
import os
import random
import resource
import subprocess
import sys
import traceback
from collections import Counter
from pathlib import Path

import numpy as np

import registry
import registry.onnx
from registry.graph.source import source_of
from support.mutations import mutated
from support.processes import ROOT
from support.sanitizers import SANITIZED
from support.seed_models import formula_seed_models, seed_models

#: A case's time includes its compiles, which the sanitizers make several times longer.
SECONDS, BYTES = 150 if SANITIZED else 30, 2**29
_MOST_ELEMENTS = 2**20  # of an input that is made up, and of an output that is compared


def _inputs(graph, number):
    """None if the model asks for more than is worth making."""
    rng, arrays = np.random.default_rng(number), {}
    for name, kind in source_of(graph).inputs.items():
        shape = [2 if size is None else size for size in kind.shape or ()]
        if math.prod(filter(None, shape)) > _MOST_ELEMENTS or len(shape) > 64:
            return None
        arrays[name] = np.asarray(rng.uniform(-3, 3, shape)).astype(kind.dtype)
    return arrays


def _is_modest(array):
    """With larger numbers, or NaN, a pass rightly changes what overflows or cancels."""
    return array.dtype.kind in "iub" or (abs(array.astype("f8")) < 1e6).all()


def _compare(got, plain, constants):
    assert (got.shape, got.dtype) == (plain.shape, plain.dtype)
    got, plain = (each.ravel()[:_MOST_ELEMENTS].astype("f8") for each in (got, plain))
    if all(map(_is_modest, [plain, *constants])):
        assert np.allclose(got, plain, rtol=0, atol=1e-2 * abs(plain).max(initial=1))


def outcome(number, seeds):
    rng = random.Random(number)
    data = mutated(rng.choice(seeds), rng)
    try:
        graph = registry.onnx.load(data)
        plan = registry.compile(graph)
        if (inputs := _inputs(graph, number)) is None:
            return "compiled"
        results = plan.run(inputs)
        plan.explain()
        plain = registry.compile(graph, passes=[]).run(inputs)
    except registry.RegistryError as error:
        message = str(error)
        readable = message.isprintable() and 0 < len(message) < 2000
        return "refused" if readable else f"failed with the message {message!a:.300}"
    for name, each in results.items():
        _compare(each, plain[name], source_of(graph).constants.values())
    return "ran"


def _work(first, stop):
    seeds = seed_models()
    if not os.environ.get("REGISTRY_NO_COMPILE"):
        seeds += formula_seed_models().values()
    if not SANITIZED:  # ASan reserves terabytes of addresses
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + BYTES,) * 2)
    faulthandler.enable()
    for number in range(first, stop):
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        try:
            with np.errstate(all="ignore"):
                print(outcome(number, seeds), flush=True)
        except Exception:
            print("failed", ascii(traceback.format_exc(-3)), flush=True)


def fuzz(first, count, **env):
    """How often each outcome came, and the failures by case. A crash or a hang is a failure."""
    counts, failures, number, stop = Counter(), {}, first, first + count
    env = os.environ | env | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"}
    env["ASAN_OPTIONS"] = f"{env.get('ASAN_OPTIONS', '')}:max_allocation_size_mb={BYTES >> 20}"
    while number < stop:
        words = [sys.executable, "-m", __name__, str(number), str(stop)]
        done = subprocess.run(words, env=env, capture_output=True, text=True, errors="replace")
        lines = done.stdout.splitlines()
        if done.returncode:
            lines.append(f"failed with status {done.returncode}: {done.stderr[-4000:]}")
        for line in lines:
            kind, _, text = line.partition(" ")
            counts[kind] += 1
            if text:
                failures[number] = text.replace("\\n", "\n")
            number += 1
    return counts, failures


if __name__ == "__main__":
    _work(*map(int, sys.argv[1:]))
