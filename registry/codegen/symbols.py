"""What is in a compiled file: the symbols that it defines, and a digest of its code."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from registry.core.errors import BuildError
from registry.formula.expression import digest

_CODE = ("SHT_PROGBITS", "SHT_RELA", "SHT_INIT_ARRAY", "SHT_FINI_ARRAY")
#: They can hold the address of the dynamic section, which patchelf moves.
_PATCHED = (".got", ".got.plt")


def defined_symbols(path: Path) -> set[str]:
    """The names in an object that other objects can link to, weak and hidden ones included."""
    with path.open("rb") as file:
        table = next(ELFFile(file).iter_sections("SHT_SYMTAB"))
        assert isinstance(table, SymbolTableSection)
        past_locals = range(table["sh_info"], table.num_symbols())
        symbols = map(table.get_symbol, past_locals)
        return {symbol.name for symbol in symbols if symbol["st_shndx"] != "SHN_UNDEF"}


def code_digest(path: Path) -> str:
    """Covers what a library's kernels run and read, but not how the file is laid out.

    It is empty for a file that is cut short or is no library.
    """
    parts: list[str | bytes] = []
    try:
        with path.open("rb") as file:
            library = ELFFile(file)
            for segment in library.iter_segments("PT_LOAD"):
                if segment["p_offset"] + segment["p_filesz"] > library.stream_len:
                    return ""
            for section in sorted(library.iter_sections(), key=lambda each: str(each.name)):
                if isinstance(section, SymbolTableSection) and section["sh_type"] == "SHT_DYNSYM":
                    named = [each for each in section.iter_symbols() if each.name]
                    parts += [f"{each.name} {each['st_value']}" for each in named]
                elif section["sh_flags"] & SH_FLAGS.SHF_ALLOC and section["sh_type"] in _CODE:
                    parts += [section.data()] * (section.name not in _PATCHED)
    except ELFError:
        return ""
    return digest(*parts)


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
