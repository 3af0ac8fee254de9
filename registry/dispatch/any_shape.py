"""Serves a built-in's first call at a new shape from a launch template, without its planner."""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from registry.backends.interface import HOST
from registry.backends.launcher import as_in_numpy
from registry.backends.native import native
from registry.backends.symbolic_array import Memory, SymbolicArray
from registry.core import settings
from registry.core.dtypes import Array, NumPyType
from registry.core.tape import CannotTape, Tape, pinned, with_taped
from registry.tensor.layout import LaidOutArray
from registry.tensor.site import Site
from registry.tensor.taped_site import LaunchTemplate, TapedSite

#: Plans a call on a site, and returns its results.
Emit = Callable[[Site, tuple[Any, ...], dict[str, Any]], Any]

_PLAIN = frozenset([type(None), bool, int, float, str])
_MOST_ITEMS, _MOST_KINDS, _MOST_TEMPLATES = 16, 64, 16
#: A template is recorded after so many calls that none served, since it costs as much as those.
_MISSES = 4


class _Template(NamedTuple):
    launches: LaunchTemplate
    container: type | None  # of the results; None for a lone array
    #: Each has a dtype, and a register for each size.
    results: list[tuple[NumPyType, list[int]]]


class _Kind:
    """The templates for the calls that differ only in their arrays' sizes."""

    def __init__(self, sizes: list[int]) -> None:
        self.templates: list[_Template] = []
        #: By position, the sizes that have had only one value.
        self.fixed = dict(enumerate(sizes))
        self.misses = self.recordings = 0


def _describe(items: Any, key: list[Any], arrays: list[Array]) -> bool:
    """Add some arguments to a key, but for their arrays' sizes. False if one has no key."""
    for each in items:
        kind = type(each)
        if kind is np.ndarray and each.flags.carray and each.dtype.isnative:
            arrays.append(each)
            key += each.dtype, each.ndim
        elif kind in _PLAIN:
            key.append(repr(each))
        elif kind in (tuple, list) and len(each) <= _MOST_ITEMS:
            key.append((kind, len(each)))
            if not _describe(each, key, arrays):
                return False
        else:
            return False
    return True


def _no_constants(wanted: object) -> NoReturn:
    raise CannotTape("an eager call keeps no weights")


class AnyShape:
    """One op's templates, for calls on the host with contiguous arrays and no `out`."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._kinds: dict[tuple[Any, ...], _Kind] = {}

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The call's results, or NotImplemented if it must be planned."""
        key: list[Any] = [native().threads(), settings.may_use_winograd(), *kwargs, None]
        arrays: list[Array] = []
        if "out" in kwargs or not _describe((*args, *kwargs.values()), key, arrays):
            return NotImplemented
        sizes = [size for each in arrays for size in each.shape]
        if (kind := self._kinds.get(name := tuple(key))) is None:
            if len(self._kinds) >= _MOST_KINDS:
                self._kinds.clear()
            kind = self._kinds[name] = _Kind(sizes)
        for template in kind.templates:
            if (registers := template.launches.tape.played(sizes)) is not None:
                return _run(template, registers, arrays)
        kind.fixed = {k: size for k, size in kind.fixed.items() if sizes[k] == size}
        kind.misses += len(kind.fixed) < len(sizes)
        if kind.misses >= _MISSES and kind.recordings < _MOST_TEMPLATES:
            kind.misses, kind.recordings = 0, kind.recordings + 1
            self._record(kind, args, kwargs, sizes, len(arrays))
        return NotImplemented

    def _record(self, kind: _Kind, args: Any, kwargs: Any, sizes: list[int], arrays: int) -> None:
        tape, pointers = Tape(sizes), iter(range(1, arrays + 1))
        taped = (pinned(each) if k in kind.fixed else each for k, each in enumerate(tape.inputs))

        def stand_in(array: Array) -> SymbolicArray:
            shape: list[Any] = [next(taped) for _ in array.shape]
            return SymbolicArray(Memory(next(pointers)), 0, shape, array.dtype)

        site = TapedSite(HOST.executor(), tape, arrays, _no_constants)
        try:
            made = self._emit(site, *with_taped(stand_in, (args, kwargs), np.ndarray))
            container = type(made) if isinstance(made, tuple | list) else None
            results = [
                each.array if isinstance(each, LaidOutArray) else each
                for each in (made if container else [made])
            ]
            types = [(each.dtype, list(map(tape.register_of, each.shape))) for each in results]
            template = _Template(site.template(results), container, types)
        except Exception:  # the planner gets past it on real arrays, or else explains it
            return
        if site.is_reusable:
            kind.templates = [template, *kind.templates]


def _run(template: _Template, registers: list[Any], arrays: list[Array]) -> Any:
    module, (launches, container, types) = native(), template
    results = [as_in_numpy(np.empty, [registers[k] for k in shape], own) for own, shape in types]
    scratch, words = None, [1, 0, -1]
    if nbytes := registers[launches.scratch_bytes]:
        scratch = as_in_numpy(HOST.executor().arena, nbytes, False)
    for each in (*arrays, *results):
        words += 0, module.address(each), -1
    pointers = struct.pack(f"{len(words)}q", *words)
    if parts := tuple([(*each, pointers, 0) for each in launches.launches]):
        module.filled(parts, 0 if scratch is None else module.address(scratch), [], [registers])()
    return container(results) if container else results[0]
