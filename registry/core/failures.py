"""The errors that the elements of a vectorized function can raise, each known by a code."""

import zlib

from registry.core.errors import RegistryError, error_of_both

#: A kernel's status is the negative of a code. Those above this one's have other meanings.
LEAST_CODE = 256
_known: dict[int, tuple[type[BaseException], str]] = {}


def register(error: type[BaseException], message: str, where: str, *identity: object) -> int:
    """The code for an error. Kernels hold it, so it does not depend on `where`, a file and line."""
    hashed = zlib.crc32(repr((error.__name__, message, *identity)).encode())
    code = LEAST_CODE + hashed % 2**30
    _known[code] = error, f"{message or 'raised for an element'}{where}"
    return code


def error_for(code: int) -> BaseException:
    """An instance of the class that the function raises, which is a RegistryError too."""
    error, message = _known.get(code, (RuntimeError, "a vectorized function raised for an element"))
    return error_of_both(RegistryError, error, message)
