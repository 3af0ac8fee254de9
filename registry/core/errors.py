"""Every error is a RegistryError, and also the built-in that a NumPy user would catch."""

from functools import cache
from typing import Any


class RegistryError(Exception):
    """The base of every error that the registry raises."""


class ArgumentError(RegistryError, ValueError):
    """A wrong shape, value or setting."""


class SignatureError(RegistryError, TypeError):
    """Arguments that do not fit an op's parameters, or a function that cannot be an op."""


class DTypeError(RegistryError, TypeError):
    """A dtype that an op or one of its steps does not take."""


class OutputTypeError(DTypeError, ValueError):
    """An `out` of the wrong kind. NumPy raises either built-in, depending on the function."""


class RangeError(RegistryError, OverflowError, ValueError):
    """A Python number that does not fit the dtype it meets."""


class OutOfMemoryError(RegistryError, MemoryError):
    """An output or scratch buffer that could not be allocated."""


class MissError(RegistryError, LookupError):
    """No kernel has this key."""


class UnknownNameError(MissError, ValueError, TypeError):
    """Something that names no place, dtype, layout or ISA."""


class TraceError(RegistryError, TypeError):
    """A formula that cannot become a kernel."""


class BuildError(RegistryError, RuntimeError):
    """A compile, link or load that failed."""


class NoCompilerError(BuildError, LookupError):
    """A kernel must be compiled, and that is impossible or forbidden."""


class LaunchError(RegistryError, RuntimeError):
    """A kernel or a CUDA call returned a failure."""


class NoDeviceError(RegistryError, RuntimeError):
    """CUDA was asked for, and there is no driver or no GPU."""


class ExportError(RegistryError, BufferError):
    """A DLPack export that cannot be made as it was asked for."""


class SampleIndexError(RegistryError, IndexError):
    """A position past the end of a TensorList."""


class BoundsError(RegistryError, IndexError, ValueError):
    """An index or an axis that is out of range, in an array formula."""


class ModelError(RegistryError, ValueError):
    """A model that is damaged or makes no sense."""


class UnsupportedError(ModelError, NotImplementedError):
    """A model that uses an operator, attribute or dtype that the registry lacks."""


class MissingFileError(RegistryError, FileNotFoundError, ValueError):
    """A model's or a template's file that does not exist."""


class CheckError(RegistryError, AssertionError):
    """A kernel that `registry.check` found to be wrong."""


class PlatformError(RegistryError, ImportError):
    """An operating system or CPU that the package cannot run on."""


def error_of_both(
    ours: type[RegistryError], theirs: type[BaseException], message: str
) -> RegistryError:
    """An error that is caught as either class, for what a user's function raises."""
    try:
        both = _joined(ours, theirs)  # type: ignore[arg-type]
        made: RegistryError = (both if issubclass(both, OSError) else Exception).__new__(both)
    except TypeError:  # their class is laid out in C in a way of its own
        return ours(message)
    made.args = (message,)
    return made


@cache
def _joined(ours: type[RegistryError], theirs: type[BaseException]) -> Any:
    if issubclass(ours, theirs):
        return ours
    members = {
        "__module__": theirs.__module__,
        "__str__": Exception.__str__,
        "__reduce__": lambda self: (error_of_both, (ours, theirs, *self.args)),
    }
    bases = (theirs,) if issubclass(theirs, ours) else (ours, theirs)
    return type(theirs.__name__, bases, members)
