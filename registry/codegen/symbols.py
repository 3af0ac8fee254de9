"""The check that keeps a linker from choosing between two bodies for one name."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from registry.core.errors import BuildError


def defined_symbols(path: Path) -> set[str]:
    """The names in an object that other objects can link to, weak and hidden ones included."""
    with path.open("rb") as file:
        table = next(ELFFile(file).iter_sections("SHT_SYMTAB"))
        assert isinstance(table, SymbolTableSection)
        past_locals = range(table["sh_info"], table.num_symbols())
        symbols = map(table.get_symbol, past_locals)
        return {symbol.name for symbol in symbols if symbol["st_shndx"] != "SHN_UNDEF"}


def check_symbols(objects: Mapping[Path, Sequence[str]]) -> None:
    """Each object must define its own symbol, which is listed first, and none but its aliases."""
    strays: dict[str, list[str]] = defaultdict(list)
    for path, (own, *aliases) in objects.items():
        defined = defined_symbols(path)
        if own not in defined:
            raise BuildError(f"{path.name} does not define its symbol {own}")
        for name in defined - {own, *aliases}:
            strays[name].append(own)
    if strays:
        lines = [
            f"  {name} is defined by {', '.join(by[:3])}" for name, by in sorted(strays.items())
        ]
        raise BuildError(
            "symbol clash: a kernel may define only its own symbol, or the linker could give one "
            "kernel another's code. Make these static:\n" + "\n".join(lines[:10])
        )
