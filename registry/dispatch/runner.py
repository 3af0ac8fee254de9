"""What every kind of op does with a call, on one place and ISA."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from registry.backends import loader
from registry.backends.device_views import DeviceView
from registry.backends.interface import Executor, backend_for
from registry.backends.native import native
from registry.codegen.spec import Spec
from registry.core import agreement, meaning
from registry.core.dtypes import DType, NumPyType, Shape
from registry.core.errors import ArgumentError, DTypeError, RegistryError
from registry.core.keys import Isa, Layout, Place
from registry.dispatch.any_shape import AnyShape
from registry.dispatch.definition import FormulaDefinition
from registry.tensor.copying import Copier
from registry.tensor.device_site import locate
from registry.tensor.site import BoundCall, Site
from registry.tensor.tensor import Tensor

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_USUAL = frozenset([np.ndarray, DeviceView, Tensor, int, float, bool, str, tuple, list, type(None)])


class Inferred(NamedTuple):
    """The shape and dtype of each of a call's results."""

    types: list[tuple[Shape, NumPyType]]
    many: bool  # they come as a tuple or list, even if there is one


def _declined(args: Args, kwargs: Kwargs) -> Any:
    return NotImplemented


def _is_tensor(value: Any) -> bool:
    """Whether it is an array that C cannot read as it is, or a list that starts with one."""
    if type(value) is list or type(value) is tuple:
        value = value[0] if value else None
    return type(value) is not np.ndarray and hasattr(value, "__dlpack__")


def _view(site: Site, value: Any, writes: bool = False) -> Any:
    if type(value) in (list, tuple) and (writes or _is_tensor(value)):
        return type(value)([_view(site, each, writes) for each in value])
    if isinstance(value, Tensor) and value.layout != Layout.plain:
        return value
    array = site.view(value, "", writes)
    return value if array is None else array


def _as_views(site: Site, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    """The arguments with an array over each tensor's memory. None if that is no use, or fails."""
    if not (site.device or any(map(_is_tensor, (*args, *kwargs.values())))):
        return None
    try:
        named = {name: _view(site, each, name == "out") for name, each in kwargs.items()}
        named.pop("stream", None)
        return tuple([_view(site, each) for each in args]), named
    except RegistryError:  # planning meets the same fault, and explains it
        return None


class Runner:
    """Serves one op's calls on one place and ISA. Each kind of op has a subclass.

    A subclass checks and plans a call in `emit`, and teaches `fast` to repeat it without Python.
    With a `dtype`, it takes only arguments that promote to it.
    """

    #: The formula that the arrays broadcast into, if the op is one or is the gradient of one.
    elementwise: FormulaDefinition | None = None
    #: Refuses labelled arrays that the op would pair wrongly. See `Traits.check_labels`.
    check_labels: Callable[..., None] | None = None
    #: For a built-in whose plans depend on shapes: what serves its first call at a new one.
    any_shape: AnyShape | None = None

    def __init__(self, name: str, place: Place, isa: Isa | None, dtype: DType | None) -> None:
        self.name, self.place, self.isa, self.dtype = name, place, isa, dtype
        #: Serves a warm call without running Python, or returns NotImplemented.
        self.fast: Callable[[Args, Kwargs], Any] = _declined
        self.layout: Layout | None = None
        self._copies: dict[Any, Any] = {}
        self._warm: Callable[..., Any] | None = None

    def serve_by(self, serve: Callable[..., Any]) -> None:
        """Set the native function for warm calls. Off the host, it also gets the site's device."""
        self._warm = serve
        place = backend_for(self.place).native_place()
        self.fast = native().on_device(place, Tensor, serve) if place else serve

    def require_layout(self, layout: Layout) -> None:
        self.layout = layout
        if layout != Layout.plain:
            self.fast = _declined

    def call(self, args: Args, kwargs: Kwargs) -> Any:
        """Run a call, by the warm path if that takes it."""
        result = native().serve(self.fast, args, kwargs)
        if result is NotImplemented:
            return self.call_at(self._site(args, kwargs), args, kwargs)
        return result

    def call_at(self, site: Site, args: Args, kwargs: Kwargs) -> Any:
        """Make a call that `fast` has declined. It may still be warm once its tensors are views."""
        views = _as_views(site, args, kwargs) if self._warm else None
        if views and self._warm:
            with site.lock:
                site.claim()
                result = self._warm(*views, *filter(None, [site.device]))
            if result is not NotImplemented:
                return site.present(result, kwargs.get("out"))
        result = NotImplemented
        if self.any_shape and not (views or site.device or self.layout):
            result = self.any_shape.call(args, kwargs)
        if result is NotImplemented:
            site.wraps = bool(site.device)
            result = self.bind_at(site, args, kwargs)()
        self.note(site.executor, *(views or (args, kwargs)))
        return result

    def note(self, executor: Executor, args: Args, kwargs: Kwargs) -> None:
        """Learn from a call that Python has planned and run."""

    def bind(self, args: Args, kwargs: Kwargs) -> BoundCall:
        """Check and plan a call, and return it without running it."""
        site = self._site(args, kwargs)
        site.check_lasting()
        call = self.bind_at(site, args, kwargs)
        site.claim()  # uses up the DLPack handshakes just made, so that the first run repeats them
        return call

    def emit(self, site: Site, args: Args, kwargs: Kwargs, out: Any) -> Any:
        """Check the arguments, add the call's steps to the site, and return its arrays."""
        raise NotImplementedError

    def infer(self, args: Args, kwargs: Kwargs) -> Inferred:
        """Check a call as `emit` does, but only to learn the types of its results."""
        raise NotImplementedError

    def needs_shapes(self, args: Args, kwargs: Kwargs) -> bool:
        """Whether this is a call of an array formula. Only its dtypes and options matter."""
        return False

    def restructured(self, result: Any, args: Args, kwargs: Kwargs) -> Any:
        """Put a call's results into the dicts, lists and records that a user's formula returns."""
        return result

    @property
    def has_structures(self) -> bool:
        """Whether the formula has so far returned any container but a tuple."""
        return False

    def entrance(self) -> Callable[[Args, Kwargs], Any]:
        """The warm path, wrapped so that it returns the containers that the formula does."""
        fast = self.fast
        if not self.has_structures:
            return fast
        return lambda args, kwargs: self.restructured(fast(args, kwargs), args, kwargs)

    def _site(self, args: Args, kwargs: Kwargs) -> Site:
        site = locate(args, kwargs)
        if site.place != self.place:
            raise ArgumentError(
                f"this is a {self.place} kernel, but the arrays are on {site.executor.device}; "
                f"look up place='{site.place}', or move them with registry.asarray"
            )
        if self.layout:
            self._check_layout([*args, *kwargs.values()])
        return site

    def _check_layout(self, values: list[Any]) -> None:
        """Refuse arguments unless the first, or the first that is not plain, has this layout."""
        flat = [each for value in values for each in (value if type(value) is list else [value])]
        layouts = [each.layout if isinstance(each, Tensor) else Layout.plain for each in flat]
        found = next((each for each in layouts if each != Layout.plain), Layout.plain)
        if self.layout not in (found, *layouts[:1]):
            raise ArgumentError(
                f"this is the {self.layout} kernel of {self.name}, but the arguments are {found}; "
                f"look up layout='{found}', or convert them with registry.asarray"
            )

    def emit_alone(self, site: Site, args: Args, kwargs: Kwargs, out: Any = None) -> Any:
        """Check and plan a call on a site that holds no other, and return its arrays."""
        site.op = self.name
        site.copier = Copier(site.executor, self.isa, self.address, self._copies)
        return self.emit(site, args, kwargs, out)

    def bind_at(self, site: Site, args: Args, kwargs: Kwargs) -> BoundCall:
        """Check and plan a call on a site."""
        own = kwargs.copy()
        out, _ = own.pop("out", None), own.pop("stream", None)
        result = self.emit_alone(site, args, own, out)
        if self.elementwise:
            formula = self.elementwise.formula
            rest = formula.parameters[len(args) : formula.arrays]
            own = {each.name: each.default for each in rest} | own
        if not _USUAL.issuperset(map(type, (*args, *own.values()))):
            self._check_meaning(args, own)
        return site.present_later(result, out)

    def _check_meaning(self, args: Args, kwargs: Kwargs) -> None:
        """Check what no one array shows as it is read: options, labels and operators."""
        named = {f"argument {k}": each for k, each in enumerate(args, 1)} | kwargs
        named = {name: each for name, each in named.items() if type(each) not in _USUAL}
        for name, each in named.items():
            meaning.check_numbers(each, name)
        definition = self.elementwise
        if definition:
            agreement.check_labels(named | definition.formula.labelled, agreement.as_broadcast)
        elif self.check_labels:
            self.check_labels(*args, **kwargs)
        else:
            agreement.check_labels(named, agreement.as_by_shape_rule)
        if definition and not definition.builtin:
            formula = definition.formula
            kwargs = {k: v for k, v in kwargs.items() if k in formula.signature.parameters}
            agreement.check_operators(formula.function, args[: formula.arrays], kwargs)

    def check_dtype(self, found: DType) -> None:
        if self.dtype and found != self.dtype:
            raise DTypeError(
                f"this is the {self.dtype} kernel of {self.name}, but the arguments are "
                f"{found}; convert them, or look up dtype='{found}'"
            )

    def address(self, spec: Spec) -> int:
        return loader.address(spec)

    def symbol(self, spec: Spec) -> str:
        return spec.for_layout(self.layout or Layout.plain).symbol


#: By name, the built-ins that array formulas call. They put themselves here, from a higher layer.
BUILT_INS: dict[str, Callable[[Place, Isa | None], Runner]] = {}
