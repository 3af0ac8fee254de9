"""What a place provides to turn a Spec into code that can be called."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from registry.codegen.compiler import Compiler
from registry.codegen.fingerprint import INCLUDE
from registry.codegen.recipe import Recipe
from registry.codegen.spec import Spec
from registry.core.errors import BuildError
from registry.core.keys import Isa, Key
from registry.formula.expression import Program

if TYPE_CHECKING:
    from registry.codegen.lowering import Body


class Toolchain(ABC):
    """Renders, compiles and links one place's kernels. The defaults suit gcc's options."""

    #: Of a source file, as in ".c".
    suffix: str
    #: The ISAs that kernels can be compiled for on this machine, best last.
    isas: tuple[Isa | None, ...] = (None,)
    #: Of a file of compiled kernels.
    library_suffix = ".so"
    #: Whether a source exports its symbol as a function for the host to call.
    has_host_code = True
    #: The C type of a bool, in a user's kernel that also writes uint8.
    flag_type = "bool"

    @abstractmethod
    def find_compiler(self, portable: bool = False) -> Compiler:
        """Raises NoCompilerError, with advice, if there is none. `portable` is for a build."""

    @abstractmethod
    def flags(self, compiler: Compiler, isa: Isa | None) -> tuple[str, ...]:
        """The options that a kernel is compiled with."""

    @abstractmethod
    def tiling(self, program: Program, body: "Body", key: Key) -> dict[str, Any]:
        """The parameters with which the place's `transform` template loops over a formula."""

    def for_spec(self, spec: Spec) -> "Toolchain":
        """The toolchain that compiles this kernel, for a place that has several."""
        return self

    def check_symbols(self, objects: Mapping[Path, Sequence[str]]) -> None:
        """Refuse objects that define more than their own names, and so could clash when linked."""
        from registry.codegen.symbols import check_symbols

        check_symbols(objects)

    def half_types(self, own: str, alike: set[str]) -> dict[str, str]:
        """Distinct C types, by dtype code, for a kernel of dtype `own` with these 16-bit types."""
        return {}

    def without_names(self, source: str, spec: Spec) -> str:
        """Kernels for which this is the same are compiled once, and their objects renamed."""
        return source

    def file_name(self, spec: Spec) -> str:
        return spec.symbol + self.suffix

    def render(self, spec: Spec, marked: bool = False) -> str:
        from registry.codegen.render import render  # a stored kernel needs no Jinja

        return render(spec, self.for_spec(spec), marked)

    def write(self, spec: Spec, folder: Path) -> Path:
        """Render a kernel into a file of the folder."""
        (source := folder / self.file_name(spec)).write_text(self.render(spec), "utf-8")
        return source

    def compile_source(
        self, compiler: Compiler, isa: Isa | None, source: Path, target: Path
    ) -> None:
        """Make an object if `target` ends in .o, and otherwise a library."""
        mode = ("-c",) if target.suffix == ".o" else ("-shared", "-lm")
        flags, what = self.flags(compiler, isa), f"{source}, which is kept"
        compiler.run(*flags, "-I", INCLUDE, source, *mode, "-o", target, what=what)

    def compile(self, compiler: Compiler, spec: Spec, source: Path, target: Path) -> None:
        """Compile a rendered Spec. A failure in a user's template is reported at its own line."""
        try:
            self.compile_source(compiler, spec.key.isa, source, target)
        except BuildError as error:
            if not (isinstance(spec.program, Recipe) and spec.program.files):
                raise
            from registry.codegen.user_templates import blamed

            marked = self.render(spec, marked=True)
            lines = blamed(spec.program.files, marked, source.name, str(error))
            raise BuildError(f"{spec.key} does not compile:{lines}\n{error}") from None
