"""Formula ops whose arrays do not simply broadcast, such as prelu's slopes along an axis."""

import inspect
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from registry.backends.native import native
from registry.core.dtypes import DType, Shape
from registry.core.keys import Isa, Place
from registry.dispatch import arguments
from registry.dispatch.definition import FormulaDefinition
from registry.dispatch.engine import Engine, native_table
from registry.dispatch.reference import summed_to
from registry.dispatch.runner import Args, Inferred, Kwargs
from registry.tensor.site import Site


class Result(NamedTuple):
    """One of the op's results. A view differs from its array only in axes of size 1."""

    shape: Shape
    view: Shape | None = None  # None: it is the shape that the inputs broadcast to
    output: int = 0  # of the formula; an output that no result takes is dropped
    launch: int = 0


class Arrangement(NamedTuple):
    """How a call's arrays line up. registry/native/arranged.c reads this by position."""

    inputs: tuple[tuple[int, Shape], ...]  # for each of the formula's: a parameter and its view
    results: tuple[Result, ...]


def as_formula(
    function: Callable[..., Any], arrange: Callable[..., Arrangement], arrays: int
) -> Callable[..., Any]:
    """The whole op as one NumPy function, which takes all its parameters by name."""

    def formula(**named: Any) -> Any:
        values = [named.pop(name) for name in [*named][:arrays]]
        sources, results = arrange(*map(np.shape, values), **named)
        given = [np.reshape(values[k], view) if view else values[k] for k, view in sources]
        made = function(*given)
        made = made if isinstance(made, tuple) else (made,)
        found = [
            np.reshape(made[k] if view is None else summed_to(made[k], view), shape)
            for shape, view, k, _ in results
        ]
        return tuple(found) if len(found) > 1 else found[0]

    return formula


class ArrangingEngine(Engine):
    """Runs a formula on the views of its arguments that the op's `arrange` function asks for."""

    def __init__(
        self, definition: FormulaDefinition, place: Place, isa: Isa | None, dtype: DType | None
    ) -> None:
        super().__init__(definition, place, isa, dtype)
        assert definition.arrange
        self._arrange, self._arrays = definition.arrange, len(definition.traits.arrays)
        self._signature, self.elementwise = inspect.Signature(definition.parameters), None
        cached = lru_cache(maxsize=256, typed=True)(self._arrange)
        own = native_table(definition.parameters, self._arrays)
        self.serve_by(partial(native().call_arranged, own, self._table, cached))

    def infer(self, args: Args, kwargs: Kwargs) -> Inferred:
        results = self.emit(Site(), args, kwargs, None)
        many = isinstance(results, tuple)
        return Inferred(
            [(each.shape, each.dtype) for each in (results if many else [results])], many
        )

    def emit(self, site: Site, args: Args, kwargs: Kwargs, out: Any) -> Any:
        given = arguments.match(self.name, self._signature, args, kwargs)
        named = {
            name: site.laid_operand(given.pop(name), name) for name in [*given][: self._arrays]
        }
        names, values = list(named), list(named.values())
        sources, results = self._arrange(*map(np.shape, values), **given)
        inputs = []
        for source, seen in sources:
            value = values[source]
            in_place = np.shape(value) == seen and not self.definition.formula.summed
            inputs.append(value if in_place else _viewed(site.operand(value, names[source]), seen))
        if not self.definition.formula.summed:  # the formula's one output is the op's
            return super().emit(site, tuple(inputs), {}, out)
        for value in values:
            site.note_layout(value)

        ports = self._plan(self._read(site, inputs))[1].program.outputs
        dtypes = [ports[result.output].dtype for result in results]
        arrays = arguments.outputs(site, out, [result.shape for result in results], dtypes)
        launches = range(1 + max(result.launch for result in results))
        inputs = arguments.apart_from(site, inputs, arrays) if len(launches) > 1 else inputs
        for launch in launches:
            outs: list[Any] = [...] * len(ports)
            own = [(k, result) for k, result in enumerate(results) if result.launch == launch]
            for k, (shape, view, output, _) in own:
                if arrays[k] is None and view is not None:
                    arrays[k] = site.empty(shape, dtypes[k])
                outs[output] = _viewed(arrays[k], view)
            made = super().emit(site, tuple(inputs), {}, tuple(outs))
            made = made if len(ports) > 1 else (made,)
            for k, result in own:
                arrays[k] = made[result.output] if arrays[k] is None else arrays[k]
        return tuple(arrays) if len(arrays) > 1 else arrays[0]


def _viewed(operand: Any, view: Shape | None) -> Any:
    return (
        operand.reshape(view) if isinstance(operand, np.ndarray) and view is not None else operand
    )
