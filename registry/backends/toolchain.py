"""What a place provides to turn a Spec into code that can be called."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from registry.backends.libraries import open_library
from registry.backends.places import backend_for
from registry.codegen.compiler import Compiler
from registry.codegen.fingerprint import INCLUDE
from registry.codegen.recipe import Recipe
from registry.codegen.spec import Spec
from registry.core.errors import BuildError
from registry.core.keys import Isa, Key, Place
from registry.formula.expression import Program

if TYPE_CHECKING:
    from registry.codegen.lowering import Body


class Toolchain(ABC):
    """Renders, compiles, links and opens one place's kernels. Its templates are in a folder of the
    place's name. The defaults suit a compiler that takes gcc's options and makes shared libraries.
    """

    place: Place
    #: Of a source file, as in ".c".
    suffix: str
    #: The ISAs that kernels can be compiled for on this machine, best last.
    isas: tuple[Isa | None, ...] = (None,)
    #: The library that the place's Backend calls: its name, and the end of its file's name.
    runtime_name: str
    runtime_suffix = ".so"
    #: The C type of a bool, in a user's kernel that also writes uint8.
    flag_type = "bool"

    @property
    def uses_vectors(self) -> bool:
        return backend_for(self.place).uses_vectors

    @abstractmethod
    def find_compiler(self) -> Compiler:
        """Raises NoCompilerError, with advice, if there is none."""

    @abstractmethod
    def flags(self, compiler: Compiler, isa: Isa | None) -> tuple[str, ...]:
        """The options that a kernel is compiled with."""

    @abstractmethod
    def compile_runtime(self, compiler: Compiler, target: Path) -> None:
        """Build the library that `runtime_name` names."""

    @abstractmethod
    def tiling(self, program: Program, body: "Body", key: Key) -> dict[str, Any]:
        """The parameters with which the place's `transform` template loops over a formula."""

    def template_values(self, key: Key) -> dict[str, Any]:
        """The parameters that every template of the place gets."""
        return {}

    def half_types(self, own: str) -> dict[str, str]:
        """Distinct C types, by dtype code, for a user's kernel of dtype `own` with both halves."""
        return {}

    def without_names(self, source: str, spec: Spec) -> str:
        """Kernels for which this is the same are compiled once, and their objects renamed."""
        return source

    def file_name(self, spec: Spec) -> str:
        return spec.symbol + self.suffix

    def render(self, spec: Spec) -> str:
        from registry.codegen.render import render  # a stored kernel needs no Jinja

        return render(spec, self)

    def compile_source(
        self, compiler: Compiler, isa: Isa | None, source: Path, target: Path
    ) -> None:
        """Make an object if `target` ends in .o, and otherwise a library."""
        mode = ("-c",) if target.suffix == ".o" else ("-shared", "-lm")
        options = (*self.flags(compiler, isa), "-I", INCLUDE, source, *mode, "-o", target)
        compiler.run(*options, what=f"{source}, which is kept")

    def compile(self, compiler: Compiler, spec: Spec, source: Path, target: Path) -> None:
        """Compile a rendered Spec. A failure in a user's template is reported at its own line."""
        try:
            self.compile_source(compiler, spec.key.isa, source, target)
        except BuildError as error:
            if not (isinstance(spec.program, Recipe) and spec.program.files):
                raise
            from registry.codegen.render import render
            from registry.codegen.user_templates import blamed

            marked = render(spec, self, marked=True)
            lines = blamed(spec.program.files, marked, source.name, str(error))
            raise BuildError(f"{spec.key} does not compile:{lines}\n{error}") from None

    def link(self, compiler: Compiler, objects: Iterable[Path], library: Path) -> None:
        compiler.run("-shared", *objects, "-lm", "-o", library, what=f"linking {library.name}")

    def open(self, library: Path, symbol: str) -> int:
        """A kernel's address. Raises OSError or AttributeError if it cannot be loaded."""
        ffi, functions = open_library(library, f"int {symbol}(const void *, const void *);")
        return int(ffi.cast("uintptr_t", getattr(functions, symbol)))
