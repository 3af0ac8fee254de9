"""Everything that determines one kernel's source."""

from dataclasses import dataclass, field, replace

from registry.codegen.recipe import Recipe
from registry.core.cached import cached_property
from registry.core.dtypes import CODES
from registry.core.keys import Key, Layout
from registry.formula.expression import Program, identifier
from registry.formula.recorder.trace import Trace


@dataclass(frozen=True)
class Spec:
    """One kernel. `tags` tell apart those under one key: options, or a formula's digest."""

    key: Key
    program: Program | Recipe
    tags: tuple[str, ...] = ()
    #: The trace that gave the program, for a formula.
    trace: Trace | None = field(default=None, compare=False)

    @property
    def origin(self) -> str:
        """The digest of what the user wrote."""
        return self.trace.origin if self.trace else self.program.digest

    @property
    def rules(self) -> frozenset[str]:
        """The names of the rules that made a kernel of that."""
        return self.trace.rules if self.trace else getattr(self.program, "rules", frozenset())

    def for_layout(self, layout: Layout) -> "Spec":
        """This kernel under another layout's key. The plain one is compiled, and exports all."""
        return (
            self
            if layout == self.key.layout
            else replace(self, key=replace(self.key, layout=layout))
        )

    @property
    def aliases(self) -> list[str]:
        return [self.for_layout(layout).symbol for layout in Layout if layout != self.key.layout]

    @cached_property
    def symbol(self) -> str:
        """kr_{op}__{place}_{dtype}_{layout}[_{isa}][_from_{inputs}][_to_{outputs}][_{tag}...]"""
        key = self.key
        code = CODES[key.dtype]
        parts = [key.place, code, key.layout, key.isa]
        if isinstance(self.program, Program):
            for word, ports in (("from", self.program.inputs), ("to", self.program.outputs)):
                if any(port.type != code for port in ports):
                    parts += [word, *(port.type for port in ports[:8])]
        return f"kr_{identifier(key.op)}__{'_'.join(filter(None, [*parts, *self.tags]))}"
