"""From a name and a key to a Kernel. A miss says which part missed, and what there is."""

from registry.backends import loader
from registry.backends.interface import backend_for
from registry.codegen.spec import Spec
from registry.core.dtypes import AnyDType, DType, as_dtype
from registry.core.errors import DTypeError, MissError, RangeError
from registry.core.keys import Isa, Key, Layout, Place
from registry.dispatch import table
from registry.dispatch.definition import Declared
from registry.dispatch.kernel import Kernel
from registry.dispatch.op import Op


def lookup(
    name: str | Op,
    place: Place | str = Place.cpu,
    dtype: AnyDType = DType.float32,
    layout: Layout | str = Layout.plain,
    isa: Isa | str | None = None,
) -> Kernel:
    """The kernel for a key, compiled now if it is neither prebuilt nor cached.

    `isa=None` is the best that the CPU has, under REGISTRY_ISA. Nothing else falls back.
    """
    op, place, dtype = table.find(name), Place(place), as_dtype(dtype)
    layout = Layout(layout)
    isa = backend_for(place).choose_isa(None if isa is None else Isa(isa))
    definition = op._current()
    if (key := (place, dtype, layout, isa)) not in op._kernels:
        op._kernels[key] = Kernel(op, spec_for(definition, place, dtype, isa).for_layout(layout))
    kernel: Kernel = op._kernels[key]
    return kernel


def kernels(name: str | Op) -> list[Key]:
    """The keys that `lookup` can serve on this machine. Nothing is compiled to find out."""
    definition = table.find(name)._current()
    places = [place for place in Place if place in definition.places]
    targets = [(place, isa) for place in places for isa in backend_for(place).isas()]
    dtypes = served_dtypes(definition)
    specs = [spec_for(definition, place, dtype, isa) for place, isa in targets for dtype in dtypes]
    available = list(filter(loader.is_available, specs))
    return [spec.for_layout(layout).key for layout in Layout for spec in available]


def spec_for(definition: Declared, place: Place, dtype: DType, isa: Isa | None) -> Spec:
    reason = ""
    if dtype in definition.dtypes:
        try:
            return next(definition.specs(dtype, place, isa))
        except (DTypeError, RangeError) as error:
            reason = f"\n{error}"
    others = ", ".join(served_dtypes(definition)) or "none when all its inputs share one"
    raise MissError(f"{definition.name} has no kernel for dtype {dtype}; it has {others}{reason}")


def served_dtypes(definition: Declared) -> list[DType]:
    def traces(dtype: DType) -> bool:
        try:
            place = definition.places[0]
            isa = backend_for(place).isas()[0]
            return bool(next(definition.specs(dtype, place, isa)))
        except (DTypeError, RangeError):
            return False

    return list(filter(traces, definition.dtypes))
