"""Ops that are templates of their own. A Python function checks a call and plans its launches."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from registry.codegen.operands import Operand
from registry.codegen.recipe import Recipe, pack
from registry.codegen.spec import Spec
from registry.core.dtypes import Array, DType, NumPyType, Shape, listed, numpy_type, promote
from registry.core.errors import TraceError
from registry.core.keys import Isa, Key, Layout, Place
from registry.dispatch import arguments
from registry.dispatch.definition import check_served
from registry.dispatch.op import Op
from registry.dispatch.runner import Args, Kwargs, Runner
from registry.runtime.native import native
from registry.tensor.site import Site


class Variant(NamedTuple):
    """One of an op's kernels. The tags tell it from the others under its key."""

    recipe: Recipe
    tags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Templates:
    """A template op's definition."""

    name: str
    #: Takes a Job and then the op's arguments, and returns the op's result.
    plan: Callable[..., Any]
    dtypes: tuple[DType, ...]
    #: A key's kernels that a build includes. The first is the one that the key names.
    variants: Callable[[Key], Iterable[Variant]]
    builtin: bool = True

    def specs(self, dtype: DType, place: Place, isa: Isa | None) -> Iterator[Spec]:
        key = Key(self.name, place, dtype, Layout.plain, isa)
        return (Spec(key, *variant) for variant in self.variants(key))


class Job:
    """One call of a template op, while it is planned."""

    key: Key
    dtype: NumPyType

    def __init__(self, planner: "_Planner", site: Site, out: Any) -> None:
        self._planner, self.site, self.out = planner, site, out

    def choose_dtype(self, *arrays: Array) -> None:
        """The kernels are those of the dtype that these promote to."""
        planner = self._planner
        found = listed(promote([array.dtype for array in arrays])) or DType.int32
        check_served(planner.name, found, planner.definition.dtypes)
        planner._check_dtype(found)
        self.key = Key(planner.name, planner.place, found, Layout.plain, planner.isa)
        self.dtype = numpy_type(found)

    def output(self, shape: Shape) -> Array:
        """The caller's `out`, or a new array."""
        [given] = arguments.outputs(self.site, self.out, [shape], [self.dtype])
        return self.site.empty(shape, self.dtype) if given is None else given

    def launch(self, variant: Variant, values: tuple[Any, ...]) -> None:
        spec, module = Spec(self.key, *variant), native()
        packed, address = pack(values, module.address), self._planner._address(spec)
        self.site.launch(module.bind_packed(address, spec.symbol, packed, values, self.site.device))


class Templated(Op):
    _definition: Templates

    def __init__(self, definition: Templates) -> None:
        own = list(inspect.signature(definition.plan).parameters.values())[1:]
        super().__init__(definition, definition.plan, own)

    def _make_engine(self, place: Place, isa: Isa | None, dtype: DType | None = None) -> Runner:
        return _Planner(self, place, isa, dtype)


class _Planner(Runner):
    def __init__(self, op: Templated, place: Place, isa: Isa | None, dtype: DType | None) -> None:
        super().__init__(op.name, place, isa, dtype)
        self.definition, self._signature = op._definition, inspect.Signature(op._parameters)

    def emit(self, site: Site, args: Args, kwargs: Kwargs, out: Any) -> Any:
        given = arguments.match(self.name, self._signature, args, kwargs)
        if any(isinstance(each, Operand) for each in given.values()):
            raise TraceError(f"{self.name} is not a transform; call it outside the formula")
        return self.definition.plan(Job(self, site, out), **given)
