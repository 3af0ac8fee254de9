"""An array formula that a built-in runs, after its own code has seen to arguments and layouts."""

from collections.abc import Callable
from typing import Any

from registry.core import forks
from registry.core.cached import cached_property
from registry.core.dtypes import Array, DType, numpy_type
from registry.core.keys import Key
from registry.dispatch.definition import FormulaDefinition
from registry.dispatch.engine import array_engine, kinds_of
from registry.dispatch.templated import Job, Variant
from registry.formula.formula import Formula


class InnerFormula:
    """A function of one array and some ints, which must have the same kernels at every rank.

    The last of those kernels has `tags`, and each of the others has its number too.
    """

    def __init__(self, function: Callable[..., Any], tags: tuple[str, ...] = ()) -> None:
        self._function, self._tags = function, tags

    @cached_property
    def _definition(self) -> FormulaDefinition:
        formula = Formula(self._function, 1)
        return FormulaDefinition(self._function.__name__, tuple(DType), formula, builtin=True)

    def variants(self, key: Key) -> list[Variant]:
        """The kernels to prebuild, starting with the last."""
        with forks.postponed():  # only now, so that `import registry` stays quick
            from registry.dispatch.schedules import Schedules

        formula = self._definition.formula
        count = len(formula.parameters) - 1
        kinds: Any = numpy_type(key.dtype), *[int] * count
        given = [(10, 96), *[1] * count]
        specs: list[Any] = Schedules(formula, self._tags).specs(key, kinds, given)
        return [Variant(each.program, each.tags) for each in reversed(specs)]

    def run(self, job: Job, x: Array, *numbers: int, out: Array) -> None:
        if (engine := job.planner.engines.get(self)) is None:
            engine = job.planner.engines[self] = array_engine(
                job.planner, self._definition, self._tags
            )
        engine.emit(job.site, kinds_of([x, *numbers]), [x, *numbers], out)
