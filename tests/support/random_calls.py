"""Random calls of the built-ins: valid ones against their references, and then spoiled ones."""

import copy
import itertools
import resource
import sys
import warnings
from collections import Counter

import numpy as np

import registry
from registry import DType, Key, Layout, Place
from registry.backends import loader
from registry.backends.cpu.features import usable_isas
from registry.checking.cases import Case, Checker
from registry.dispatch import table
from registry.dispatch.op import definition_of

KINDS = ("end", "start", "strided", "overlap", "special")
JUNK = [
    *(None, True, "", "same", "{{", b"x", ..., object(), {}, len, np.float32, 1j),
    *(0, 1, -1, 2, -7, 64, 2**31, 2**63, -(2**63), 2**200, 0.0, 0.5, -1.5, 1e300, np.nan, np.inf),
    *(
        [],
        [[]],
        [0],
        [1, 2],
        [[1], [1, 2]],
        (0, 0),
        (-1, -1),
        (1, 2, 3, 4),
        (2**40, 1),
        [None],
        ["a"],
    ),
    *(np.ones(shape, "f4") for shape in [(), 0, 1, 3, (0, 4), (2, 3), (1, 1, 1, 1), (1,) * 40]),
    *(np.ones(2, dtype) for dtype in ("i8", "?", "c8", "O", "U1", "M8[s]", "u2", ">f8")),
]


def thrice(op, given):
    """The third call replays a recorded plan if it can, and must give what the first gave."""
    first, _, third = (op(**given) for _ in range(3))
    pairs = zip(first, third, strict=True) if isinstance(first, tuple | list) else [(first, third)]
    for planned, replayed in pairs:
        assert np.asarray(planned).tobytes() == np.asarray(replayed).tobytes()


def run(count, seed=0):
    """Each of `count` valid calls is followed by one with an argument replaced by junk."""
    checkers = {name: Checker(op) for name, op in table.builtins().items()}
    tally, turn = Counter(), 0
    while tally["right"] < count:
        rng = np.random.default_rng([seed, turn := turn + 1])

        def pick(choices, rng=rng):
            return choices[rng.integers(len(choices))]

        op = table.find(pick(list(checkers)))
        layout = pick([Layout.plain] * 3 + list(Layout))
        own = definition_of(op)  # the other dtypes are not prebuilt
        dtypes = own.dtypes if loader.can_compile(Place.cpu) else own.usual_dtypes
        key = Key(op.name, Place.cpu, pick(dtypes), layout, pick(usable_isas()))
        case = Case(key, pick(KINDS), int(2 ** rng.uniform(0, 10)) - 1, int(rng.integers(1000)))
        name = spoiler = None
        try:
            if not checkers[op.name].run(case):
                continue
            tally["right"] += 1
            args, kwargs = checkers[op.name].draw(case)
            given = op.__signature__.bind(*args, **kwargs).arguments
            name, spoiler = pick(list(op.__signature__.parameters)), pick(JUNK)
            thrice(op, given)
            try:
                thrice(op, given | {name: copy.copy(spoiler)})
                tally["spoiled and served"] += 1
            except registry.RegistryError:
                tally["spoiled and refused"] += 1
        except Exception as error:
            tally["faults"] += 1
            print(f"{op.name} {case} {name}={spoiler!r:.40}: {error!r:.200}", flush=True)
    print(dict(tally))
    return tally["faults"]


def sweep():
    """Every piece of junk, as every argument of every op."""
    faults = 0
    for op in table.builtins().values():
        key = Key(op.name, Place.cpu, DType.float32, Layout.plain, usable_isas()[-1])
        args, kwargs = Checker(op).draw(Case(key, "end", 5, 0))
        given = op.__signature__.bind(*args, **kwargs).arguments
        for name, spoiler in itertools.product(op.__signature__.parameters, JUNK):
            try:
                thrice(op, given | {name: copy.copy(spoiler)})
            except registry.RegistryError:
                continue
            except Exception as error:
                faults += 1
                print(f"{op.name} {name}={spoiler!r:.40}: {error!r:.200}", flush=True)
    return faults


def main(count, seed=0):
    """Junk can ask for a vast result, which must fail to be allocated and not be filled."""
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()  # noqa: SIM115
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**31,) * 2)
    warnings.simplefilter("ignore", RuntimeWarning)
    sys.exit(bool(run(count, seed) + sweep()))
