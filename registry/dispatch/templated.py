"""Ops that are templates of their own. A Python function checks a call and plans its launches."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from registry.backends.interface import Executor
from registry.codegen.recipe import Recipe
from registry.codegen.spec import Spec
from registry.core.dtypes import Array, DType, NumPyType, Shape, as_dtype, numpy_type, promote
from registry.core.keys import Isa, Key, Layout, Place
from registry.dispatch import arguments
from registry.dispatch.any_shape import AnyShape
from registry.dispatch.definition import Definition, check_served
from registry.dispatch.launch_plans import LaunchPlans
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
    #: The keyword-only ints and floats that `plan` passes on to kernels and never looks at.
    run_time: Mapping[str, type] = field(default_factory=dict)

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
        self.planner, self.site, self.out = planner, site, out

    def choose_dtype(self, *arrays: Array) -> None:
        """Use the kernels of the dtype that these arrays promote to."""
        self.key, self.dtype = self.planner.key_for(tuple([each.dtype for each in arrays]))

    def inputs(self, **named: Any) -> list[LaidOutArray]:
        """Read the named arrays, choose the kernels' dtype, and convert each to that."""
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
        if self.out is None and layout == Layout.plain and not dtypes:
            return LaidOutArray(self.site.empty(shape, self.dtype))
        return self.outputs([shape], layout, dtypes)[0]

    def apart(self, source: LaidOutArray, *results: LaidOutArray) -> LaidOutArray:
        """The input, or a copy if writing the results could change it."""
        if self.out is None or not arguments.overlaps_any(source.array, [r.array for r in results]):
            return source
        return source.holding(self.site.copy_of(source.array, like=source.array))

    def prepared(
        self, is_fixed: bool, prepare: Callable[..., Array], array: Array, *options: Any
    ) -> Array:
        """`prepare(job, array, *options)`, such as packed weights. It must read nothing else.

        If the array never changes, this is done once, and a graph keeps it for all its sizes.
        """
        if not is_fixed:
            return prepare(self, array, *options)
        planner, key, dtype, options = self.planner, self.key, self.dtype, options

        def make(site: Site, source: Array) -> Array:
            job = Job(planner, site, None)
            job.key, job.dtype = key, dtype
            return prepare(job, source, *options)

        return self.site.prepared(make, array, (prepare, key, options))

    def move(self, to: LaidOutArray, source: LaidOutArray) -> None:
        """Launch this op's own copy kernel."""
        for call in self.site.copier.calls(to, source, self.key.op):
            self.site.launch(call)

    def fill(self, to: Array, source: Any) -> None:
        self.site.launch(self.site.copier.call(to, source, self.key.op))

    def address_of(self, variant: Variant) -> int:
        """The address of one of the op's CPU kernels, for another of them to call."""
        return self.planner.kernel(self.key, variant)[0]

    def launch(self, variant: Variant, values: tuple[Any, ...]) -> None:
        address, symbol = self.planner.kernel(self.key, variant)
        self.site.launch(self.site.bind_struct(address, symbol, variant.recipe, values))


class _Typed(Exception):
    """Ends the planning of a call once its results' types are known."""


class _Probe(Job):
    """A Job that stops at the allocation of the results, to learn only their types."""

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
        self.definition, signature = definition, inspect.Signature(definition.parameters)
        self._match = arguments.matcher(self.name, signature)
        self.check_labels = definition.traits.check_labels
        self._keys: dict[frozenset[NumPyType], tuple[Key, NumPyType]] = {}
        self._kernels: dict[object, tuple[int, str]] = {}
        #: What runs each InnerFormula that the op has used.
        self.engines: dict[object, Any] = {}
        names = list(signature.parameters)
        self._plans = LaunchPlans(names, definition.traits.arrays, definition.run_time)
        self.serve_by(self._plans.replay)
        self.any_shape = AnyShape(self.emit_alone) if definition.builtin else None

    def key_for(self, dtypes: tuple[NumPyType, ...]) -> tuple[Key, NumPyType]:
        """The key for arrays of these dtypes, and the dtype that they promote to."""
        if (known := self._keys.get(distinct := frozenset(dtypes))) is None:
            found = as_dtype(promoted := promote(dtypes))
            if found == DType.int16 and promoted not in dtypes:  # it is int8 with uint8
                found = found if found in self.definition.dtypes else DType.int32
            check_served(self.name, found, self.definition.dtypes)
            self.check_dtype(found)
            key = Key(self.name, self.place, found, Layout.plain, self.isa)
            known = self._keys[distinct] = key, numpy_type(found)
        return known

    def kernel(self, key: Key, variant: Variant) -> tuple[int, str]:
        """The address and the symbol of one of the op's kernels, loaded on first use."""
        name = key.op, key.dtype, variant.recipe.digest, variant.tags
        if (known := self._kernels.get(name)) is None:
            spec = Spec(key, *variant)
            known = self._kernels[name] = self.address(spec), self.symbol(spec)
        return known

    def note(self, executor: Executor, args: Args, kwargs: Kwargs) -> None:
        self._plans.note(self.bind_at, executor, args, kwargs)

    def emit(self, site: Site, args: Args, kwargs: Kwargs, out: Any) -> Any:
        given = self._match(args, kwargs)
        return self.definition.plan(Job(self, site, out), **given)

    def infer(self, args: Args, kwargs: Kwargs) -> Inferred:
        given = self._match(args, kwargs)
        try:
            result = self.definition.plan(_Probe(self, Site(), None), **given)
        except _Typed as typed:
            return Inferred(*typed.args[0])
        return Inferred([(result.shape, result.dtype)], False)
