"""Launch cost and bandwidth on the GPU, beside torch, torch.compile, CuPy and a plain copy.

Each call allocates its output.
"""

import importlib.util
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

import registry
from registry import ops
from registry.backends.interface import HOST, backend_for
from registry.tensor import intake, transfer

OURS, COPY, COMPILED = "registry", "copy", "torch.compile"
CHANNELS, ROW = 64, 1024


class Library(NamedTuple):
    """A peer. All work is on the default stream, so one wait serves everyone."""

    module: Any
    put: Callable[[Any], Any]
    get: Callable[[Any], Any]
    fuse: Callable[[Any], Any] = lambda function: function


class Case(NamedTuple):
    ours: Callable[..., Any]
    formula: Callable[..., Any]  # of a NumPy-like module and the arrays
    arrays: str  # F is a full array, R the same in rows, C a value a channel, and W one a column
    in_torch: Callable[..., Any] | None = None


@registry.transform
def swish_add(x: Any, y: Any) -> Any:
    return (t := 1.5 * x + y) / (1 + np.exp(-t))


def _rms_norm(xp: Any, x: Any, weight: Any) -> Any:
    return weight * x / xp.sqrt((x * x).mean(-1)[:, None] + 1e-6)


def _layer_norm(xp: Any, x: Any, weight: Any, bias: Any) -> Any:
    centered = x - x.mean(-1)[:, None]
    return weight * centered / xp.sqrt((centered * centered).mean(-1)[:, None] + 1e-5) + bias


def _log_softmax(xp: Any, x: Any) -> Any:
    shifted = x - xp.amax(x, -1)[:, None]
    return shifted - xp.log(xp.exp(shifted).sum(-1))[:, None]


CASES = {
    "add": Case(ops.add, lambda xp, x, y: x + y, "FF"),
    "exp": Case(ops.exp, lambda xp, x: xp.exp(x), "F"),
    "tanh": Case(ops.tanh, lambda xp, x: xp.tanh(x), "F"),
    "relu": Case(ops.relu, lambda xp, x: x * (x > 0), "F", lambda torch, x: torch.relu(x)),
    "swish_add": Case(swish_add, lambda xp, x, y: (t := 1.5 * x + y) / (1 + xp.exp(-t)), "FF"),
    "add a bias": Case(ops.add, lambda xp, x, y: x + y, "FC"),
    "prelu": Case(
        partial(ops.prelu, mode="channel"),
        lambda xp, x, alpha: xp.where(x > 0, x, alpha * x),
        "FC",
        lambda torch, x, alpha: torch.prelu(x, alpha.flatten()),
    ),
    "a bias's gradient": Case(
        lambda x, y: ops.elementwise_add_grad(x, y, x)[1],
        lambda xp, x, y: (x * 1).sum((0, 2)).reshape(y.shape),
        "FC",
    ),
    "rms_norm": Case(
        ops.rms_norm, _rms_norm, "RW", lambda torch, x, w: torch.rms_norm(x, w.shape, w, 1e-6)
    ),
    "layer_norm": Case(
        ops.layer_norm,
        _layer_norm,
        "RWW",
        lambda torch, x, w, b: torch.layer_norm(x, w.shape, w, b),
    ),
    "log_softmax": Case(ops.log_softmax, _log_softmax, "R", lambda torch, x: x.log_softmax(-1)),
}


def installed() -> dict[str, Library]:
    found = {}
    if importlib.util.find_spec("torch"):
        import torch

        if torch.cuda.is_available():
            found["torch"] = Library(
                torch, lambda x: torch.from_numpy(x).cuda(), lambda x: x.cpu().numpy()
            )
            found[COMPILED] = found["torch"]._replace(fuse=partial(torch.compile, dynamic=False))
    if importlib.util.find_spec("cupy"):
        import cupy

        found["cupy"] = Library(cupy, cupy.asarray, cupy.asnumpy, cupy.fuse(kernel_name="fused"))
    return found


def race(contenders: dict[str, Callable[[], Any]], calls: int) -> dict[str, float]:
    best = dict.fromkeys(contenders, float("inf"))
    executor = backend_for(registry.Place.cuda).executor()
    for _ in range(5):
        for name, run in contenders.items():
            executor.finish()
            started = time.perf_counter()
            for _ in range(calls):
                run()
            executor.finish()
            best[name] = min(best[name], (time.perf_counter() - started) / calls)
    return best


def _peer(name: str, library: Library, case: Case, args: list[Any]) -> Callable[[], Any]:
    formula = case.in_torch if name == "torch" and case.in_torch else case.formula
    plain = partial(formula, library.module)
    if case.arrays == "FF":
        plain = library.fuse(lambda x, y: formula(library.module, x, y))
    elif name == COMPILED:
        plain = library.fuse(plain)
    return partial(plain, *map(library.put, args))


def _check(name: str, got: Any, expected: Any) -> None:
    part = got[: len(expected)].astype(np.float64)
    error = np.linalg.norm((part - expected).ravel()) / np.linalg.norm(expected.ravel())
    if not error <= (1e-5 if got.dtype == np.float32 else 3e-3):
        raise AssertionError(f"{name} is off by {error:.1e}")


def rows(libraries: dict[str, Library], batch: int, pixels: int, calls: int) -> Iterator[str]:
    """Tab-separated: the case, then what it reached."""
    rng = np.random.default_rng(0)
    pool = rng.standard_normal((2, batch, CHANNELS, pixels), "f4")
    for dtype in ("float32", "float16"):
        full, slopes = pool.astype(dtype), pool[0, 0, :, :1].astype(dtype)
        for label, case in CASES.items():
            others = {"C": slopes, "R": full[0].reshape(-1, ROW), "W": full[1].ravel()[:ROW]}
            args = [full[k] if kind == "F" else others[kind] for k, kind in enumerate(case.arrays)]
            tensors = [registry.asarray(each, "cuda") for each in args]
            is_fused = label == "swish_add" or "R" in case.arrays
            peers = [name for name in libraries if name != COMPILED or is_fused]
            contenders = {name: _peer(name, libraries[name], case, args) for name in peers}
            got = case.ours(*tensors).numpy()
            is_full = got.size == full[0].size
            checked = [each[:1] if is_full and each.shape == got.shape else each for each in args]
            expected = case.formula(np, *(each.astype(np.float64) for each in checked))
            _check(OURS, got, expected)
            for name, run in contenders.items():
                _check(name, libraries[name].get(run()), expected)
            contenders[OURS] = partial(case.ours, *tensors)
            contenders[COPY] = partial(transfer.duplicate, tensors[0]._array)
            times = race(contenders, calls)
            moved = (case.arrays.count("F") + case.arrays.count("R") + 1) * full[0].nbytes
            share = moved / times[OURS] / (2 * full[0].nbytes / times[COPY])
            ratios = "".join(f", {times[name] / times[OURS]:.2f}x {name}" for name in peers)
            speed = f"{moved / times[OURS] / 1e9:.0f} GB/s, {share:.0%} of copy"
            yield f"{label} {dtype}\t{speed}{ratios}"


def launch_rows(libraries: dict[str, Library], calls: int) -> Iterator[str]:
    """The time of a call on arrays so small that the GPU keeps up with the host."""
    args = [np.ones((2, CHANNELS), "f4")] * 2
    arrays = {"Tensors": [registry.asarray(each, "cuda") for each in args]}
    on_gpu = {name: list(map(each.put, args)) for name, each in libraries.items()}
    arrays |= {
        f"{name}'s arrays": own
        for name, own in on_gpu.items()
        if name != COMPILED and intake.device_of(own[0]) != HOST
    }
    for label in ("add", "swish_add"):
        case = CASES[label]
        contenders = {f"{OURS} on {name}": partial(case.ours, *own) for name, own in arrays.items()}
        contenders["a bound call"] = registry.lookup(case.ours, "cuda").bind(*arrays["Tensors"])
        contenders |= {name: _peer(name, each, case, args) for name, each in libraries.items()}
        for name, seconds in race(contenders, calls).items():
            yield f"launch of {label}: {name}\t{seconds * 1e6:.1f} us"


if __name__ == "__main__":
    peers = installed()
    for row in chain(launch_rows(peers, 2000), rows(peers, batch=64, pixels=2**14, calls=20)):
        print(row, flush=True)
