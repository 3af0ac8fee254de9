"""A graph's constants where kernels read them, and their packed forms. All sizes share these."""

from collections.abc import Callable, Collection
from weakref import WeakValueDictionary

import numpy as np

from registry.backends.device_views import storage_of
from registry.backends.interface import Executor
from registry.backends.launcher import as_in_numpy
from registry.core.dtypes import Array
from registry.core.keys import Layout
from registry.graph import weight_file
from registry.tensor.device_site import site_for
from registry.tensor.layout import LaidOutArray
from registry.tensor.site import Site
from registry.tensor.taped_site import Preparation

#: Constants are compared whole only if so many of their elements agree.
_SAMPLES = 32


def graph_site(executor: Executor) -> Site:
    """A Site for planning a graph's nodes, whose read-only arrays never change."""
    site = site_for(executor)
    site.plans = True
    return site


class Weight:
    """One constant. It is placed, or packed, when a launch first needs that."""

    def __init__(self, source: Array | None, placed: Array | None = None) -> None:
        #: On the host, and perhaps in a weight file. None once nothing more will be made of it.
        self.source, self._placed = source, placed
        self._derived: dict[object, Weight] = {}

    def placed(self, executor: Executor) -> Array:
        """The constant in C order, read-only, in the memory of the executor's device."""
        if self._placed is None:
            self._placed = self._copy(executor, weight_file.in_memory)
            weight_file.drop_pages(self.source)
        return self._placed

    def _copy(self, executor: Executor, dense: Callable[[Array], Array]) -> Array:
        made = graph_site(executor).constant(as_in_numpy(dense, self.source)).view()
        made.flags.writeable = False
        return made

    def _derive(
        self, executor: Executor, key: object, make: Callable[[Site, Array], Array]
    ) -> "Weight":
        if key not in self._derived:
            whole = self._placed
            whole = self._copy(executor, _in_c_order) if whole is None else whole
            site = graph_site(executor)
            site.use(whole, "a constant")
            with site.now():
                made = make(site, whole)
            self._derived[key] = Weight(None, made)
            weight_file.drop_pages(self.source)
        return self._derived[key]

    def prepared(self, executor: Executor, wanted: Preparation) -> "Weight":
        """The packed form of this constant that a launch template asks for, made once."""
        _, region, make, key = wanted
        return self._derive(executor, (region, key), lambda site, x: make(site, region.of(x)))

    def keep_only(self, kept: "Collection[Weight]") -> None:
        """Free its packed forms, but for these."""
        self._derived = {
            key: each for key, each in self._derived.items() if each in kept or key in list(Layout)
        }
        for each in self._derived.values():
            each.keep_only(kept)

    def in_layout(self, executor: Executor, layout: Layout) -> "Weight":
        """This constant in a layout, made once."""

        def make(site: Site, array: Array) -> Array:
            return site.in_layout(LaidOutArray(array), layout, "a constant").array

        return self if layout == Layout.plain else self._derive(executor, layout, make)


def _in_c_order(array: Array) -> Array:
    return np.asarray(array, order="C")


class Weights:
    """Finds the Weight that a plan already has for a constant, if it is planned more than once."""

    def __init__(self) -> None:
        self._known: WeakValueDictionary[object, Weight] = WeakValueDictionary()

    def keep_only(self, kept: Collection[Weight]) -> None:
        for each in list(self._known.values()):
            each.keep_only(kept)

    def for_arrays(self, arrays: list[Array], stored: list[Array]) -> list[Weight]:
        """Find or make each array's Weight. A new one that is not in `stored` moves to a file."""
        owners, new, found = {id(_owner(each)) for each in stored}, [], []
        for array in arrays:
            key, tries = _fingerprint(array), 0
            while (weight := self._known.get((key, tries))) and not _equal(weight.source, array):
                tries += 1
            if weight is None:
                weight = self._known[key, tries] = Weight(array)
                new += [weight] * (id(_owner(array)) not in owners and array.flags.c_contiguous)
            found.append(weight)
        moved = weight_file.moved_to_file([each.source for each in new])  # type: ignore[misc]
        for weight, array in zip(new, moved, strict=True):
            weight.source = array
        weight_file.drop_pages(*(each.source for each in found))
        return found


def _owner(array: Array) -> object:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array if array.base is None else storage_of(array)


def _fingerprint(array: Array) -> object:
    samples = array.flat[:: max(array.size // _SAMPLES, 1)] if array.size else array
    return array.shape, array.dtype, samples.tobytes()


def _equal(a: Array | None, b: Array) -> bool:
    assert a is not None
    if a.__array_interface__ == b.__array_interface__:
        return True
    bits = f"u{a.itemsize}" if a.itemsize <= 8 else f"V{a.itemsize}"
    return np.array_equal(a.view(bits), b.view(bits))
