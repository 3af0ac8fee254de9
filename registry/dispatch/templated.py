"""Ops that are templates of their own. A Python function checks a call and plans its launches."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from registry.backends.native import native
from registry.codegen.recipe import Recipe, pack
from registry.codegen.spec import Spec
from registry.core.dtypes import Array, DType, NumPyType, Shape, listed, numpy_type, promote
from registry.core.keys import Isa, Key, Layout, Place
from registry.dispatch import arguments
from registry.dispatch.definition import Definition, check_served
from registry.dispatch.runner import Args, Inferred, Kwargs, Runner
from registry.tensor.layout import LaidOutArray
from registry.tensor.site import Site


class Variant(NamedTuple):
    """One of an op's kernels. The tags tell it from the others under its key."""

    recipe: Recipe
    tags: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class TemplateDefinition(Definition):
    """An op whose kernels are Jinja templates of its own."""

    #: Takes a Job and then the op's arguments, and returns the op's result.
    plan: Callable[..., Any]
    #: A key's kernels that a build includes. The first is the one that the key names.
    variants: Callable[[Key], Iterable[Variant]]

    @property
    def function(self) -> Callable[..., Any]:
        return self.plan if self.builtin or not self.reference else self.reference.function

    @property
    def parameters(self) -> list[inspect.Parameter]:
        own = list(inspect.signature(self.function).parameters.values())
        return own[1:] if self.function is self.plan else own

    def specs(self, dtype: DType, place: Place, isa: Isa | None) -> Iterator[Spec]:
        key = Key(self.name, place, dtype, Layout.plain, isa)
        return (Spec(key, *variant) for variant in self.variants(key))


class Job:
    """One call of a template op, while it is planned."""

    key: Key
    dtype: NumPyType

    def __init__(self, planner: "Planner", site: Site, out: Any) -> None:
        self._planner, self.site, self.out = planner, site, out

    def choose_dtype(self, *arrays: Array) -> None:
        """The kernels are those of the dtype that these promote to."""
        planner = self._planner
        found = listed(promote([array.dtype for array in arrays])) or DType.int32
        check_served(planner.name, found, planner.definition.dtypes)
        planner.check_dtype(found)
        self.key = Key(planner.name, planner.place, found, Layout.plain, planner.isa)
        self.dtype = numpy_type(found)

    def inputs(self, **named: Any) -> list[LaidOutArray]:
        """Each as a LaidOutArray of the dtype that they promote to."""
        given = {name: self.site.laid(each, name) for name, each in named.items()}
        self.choose_dtype(*(each.array for each in given.values()))
        return list(map(self.converted, given.values()))

    def converted(self, laid: LaidOutArray) -> LaidOutArray:
        if laid.dtype == self.dtype and laid.array.flags.aligned:
            return laid
        return laid.holding(self.site.copy_of(laid.array, self.dtype, like=laid.array))

    def outputs(
        self, shapes: list[Shape], layout: Layout = Layout.plain, dtypes: Sequence[NumPyType] = ()
    ) -> list[LaidOutArray]:
        """The caller's `out`, in any layout, or else new tensors. Only 4-d ones have a layout."""
        out = tuple(self.out) if isinstance(self.out, list) else self.out
        dtypes = dtypes or [self.dtype] * len(shapes)
        given = arguments.laid_outputs(self.site, out, shapes, dtypes)
        return [
            own or self.site.laid_empty(shape, dtype, layout if len(shape) == 4 else Layout.plain)
            for own, shape, dtype in zip(given, shapes, dtypes, strict=True)
        ]

    def output(
        self, shape: Shape, layout: Layout = Layout.plain, dtypes: Sequence[NumPyType] = ()
    ) -> LaidOutArray:
        return self.outputs([shape], layout, dtypes)[0]

    def apart(self, source: LaidOutArray, *results: LaidOutArray) -> LaidOutArray:
        """The input, or a copy if writing the results could change it."""
        if not arguments.overlaps_any(source.array, [each.array for each in results]):
            return source
        return source.holding(self.site.copy_of(source.array, like=source.array))

    def move(self, to: LaidOutArray, source: LaidOutArray) -> None:
        """Launch this op's own copy kernel."""
        for call in self.site.copier._replace(op=self.key.op).calls(to, source):
            self.site.launch(call)

    def fill(self, to: Array, source: Any) -> None:
        self.site.launch(self.site.copier._replace(op=self.key.op).call(to, source))

    def launch(self, variant: Variant, values: tuple[Any, ...], held: object = None) -> None:
        """`held` is whatever else the arguments point into."""
        spec, module, planner = Spec(self.key, *variant), native(), self._planner
        address, packed = planner.address(spec), pack(values, module.address)
        call = module.bind_packed(
            address, planner.symbol(spec), packed, (values, held), self.site.device
        )
        self.site.launch(call)


class _Typed(Exception):
    """Ends the planning of a call once its results' types are known."""


class _Probe(Job):
    def outputs(
        self, shapes: list[Shape], layout: Layout = Layout.plain, dtypes: Sequence[NumPyType] = ()
    ) -> list[LaidOutArray]:
        types = zip(shapes, dtypes or [self.dtype] * len(shapes), strict=True)
        raise _Typed(Inferred(list(types), True))

    def output(
        self, shape: Shape, layout: Layout = Layout.plain, dtypes: Sequence[NumPyType] = ()
    ) -> LaidOutArray:
        raise _Typed(Inferred([(shape, dtypes[0] if dtypes else self.dtype)], False))


class Planner(Runner):
    """Runs a template op, by calling its `plan` function."""

    def __init__(
        self, definition: TemplateDefinition, place: Place, isa: Isa | None, dtype: DType | None
    ) -> None:
        super().__init__(definition.name, place, isa, dtype)
        self.definition, self._signature = definition, inspect.Signature(definition.parameters)
        self.check_labels = definition.traits.check_labels

    def emit(self, site: Site, args: Args, kwargs: Kwargs, out: Any) -> Any:
        given = arguments.match(self.name, self._signature, args, kwargs)
        return self.definition.plan(Job(self, site, out), **given)

    def infer(self, args: Args, kwargs: Kwargs) -> Inferred:
        given = arguments.match(self.name, self._signature, args, kwargs)
        try:
            result = self.definition.plan(_Probe(self, Site(), None), **given)
        except _Typed as typed:
            return Inferred(*typed.args[0])
        return Inferred([(result.shape, result.dtype)], False)
