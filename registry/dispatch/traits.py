"""Traits: what the layers above dispatch know about an op. They never go by its name.

Each default is the safe answer, so an op that declares nothing but its arrays runs whole and plain.
"""

from collections.abc import Callable, Collection
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from registry.core.dtypes import Array

if TYPE_CHECKING:
    from registry.dispatch.op import Op

#: Arguments by parameter.
Named = dict[str, Any]


class Call(Protocol):
    """A checked call in a graph.

    In place of each array it has a value with a shape, a dtype and a layout. That value's
    `constant` is the array if the graph holds it, and otherwise None.
    """

    args: Named
    outputs: list[Any]

    @property
    def inputs(self) -> list[Any]: ...


class Role(Enum):
    """What an op computes, for the passes that rewrite it by algebra."""

    ADD = auto()  # these four have two parameters, which are arrays that broadcast
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    JOIN = auto()  # a list of arrays, along the parameter `axis`
    SPLIT = auto()  # one array, along `axis`
    PERMUTE = auto()  # one array's axes, by `perm`
    RESHAPE = auto()  # one array, to `shape`
    PICK = auto()  # any channels of a list of arrays
    MATRIX_PRODUCT = auto()  # `a @ b`, as a Layer
    MEAN = auto()  # of one array, along `axis`, with `keepdims`
    LAYER_NORM = auto()  # of three arrays, with `eps`
    SOFTMAX = auto()  # of one array, along `axis`
    SOFTMAX_OR_ZEROS = auto()  # along the last axis, with zeros for a row of -inf


class Layer(NamedTuple):
    """An op that gives `activation(product + bias + residual)`, and has those three parameters."""

    #: The parameter that the product is linear in.
    weight: str
    #: The result's axis that `bias` lies along, or None if it has none.
    channel_axis: Callable[[Call], int | None]
    #: Shapes one factor for each channel of the result so that it broadcasts against the weight.
    against_weight: Callable[[Call, Array], Array]
    #: An op that can make this call with `scale`, `shift`, `low` and `high` applied to its input.
    with_prologue: "Callable[[Call], Op | None]" = lambda call: None


class Blocking(NamedTuple):
    """The layout that a call wants for its images on the CPU."""

    #: Whether its results should be blocked. With None they follow most of its inputs.
    blocked: bool | None
    #: The parameters to reorder into that layout, or None for all. It reads others as they are.
    parameters: Collection[str] | None = None


PLAIN, EITHER_LAYOUT = Blocking(False), Blocking(None)


class Span(NamedTuple):
    """Some consecutive rows. Unlike a range's, its ends may be sizes on a tape."""

    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


class Window(NamedTuple):
    """Of an input's `size` rows, position i reads `span` from `i * stride - before` on."""

    size: int
    span: int = 1
    stride: int = 1
    before: int = 0

    def spanned(self, positions: Span) -> Span:
        """The rows under these positions, with any of the padding."""
        first, last = (
            each * self.stride - self.before for each in (positions.start, positions.stop - 1)
        )
        return Span(first, last + self.span)


class Rows(NamedTuple):
    """How the rows of a call's 4-d result follow from those of its inputs."""

    #: For the parameters that it needs only some rows of. It reads the others whole.
    windows: dict[str, Window]
    #: Each position of a window gives this many rows.
    factor: int = 1
    #: The arguments that change when it makes only these rows, from just the rows that they read.
    for_band: Callable[[Span], Named] = lambda rows: {}

    def positions(self, rows: Span) -> Span:
        """The positions of the windows that give these rows."""
        return Span(rows.start // self.factor, -(-rows.stop // self.factor))

    def made(self, rows: Span) -> Span:
        """The fewest rows that the call can make, with these among them."""
        positions = self.positions(rows)
        return Span(positions.start * self.factor, positions.stop * self.factor)

    def read(self, name: str, rows: Span) -> Span:
        """The rows of a parameter that these rows of the result depend on."""
        spanned = self.windows[name].spanned(self.positions(rows))
        return Span(max(spanned.start, 0), min(spanned.stop, self.windows[name].size))


class Traits(NamedTuple):
    """What one op says of itself. `traits_of(op)` gives it."""

    #: The parameters that take arrays, in order.
    arrays: tuple[str, ...] = ()
    #: Those among them that take a list of arrays.
    lists: tuple[str, ...] = ()
    #: The parameters that take an elementwise op, or its name.
    ops: tuple[str, ...] = ()
    #: The arrays that it writes in place. Its runners give their new values as the last results.
    mutates: tuple[str, ...] = ()
    #: Whether a Python number may stand for an array, and takes on the dtype of the others.
    takes_numbers: bool = False
    #: How many arrays a built-in returns, if it returns only arrays and always as many.
    results: int | None = None
    #: Given the arguments, refuses labelled arrays that it would pair wrongly. None goes by shapes.
    check_labels: Callable[..., None] | None = None

    #: If it is no transform: a traceable NumPy function with its parameters and results. torch's
    #: derivatives, batches and symbolic shapes come from that.
    formula: Callable[..., Any] | None = None
    #: An op for its gradients, to use in place of its formula's.
    gradient: "Op | None" = None

    #: Whether it is a formula whose every result element comes from the broadcast inputs' own.
    elementwise: bool = False
    #: For an arranged formula: an elementwise op that gives its result from the arranged views.
    as_elementwise: "Op | None" = None
    role: Role | None = None
    #: If all that it does is to clamp: from its scalars to the bounds, where None is no bound.
    clamp: Callable[..., tuple[Any, Any]] | None = None
    layer: Layer | None = None
    #: Whether it checks the values of integer arrays before the launch, and so needs them stored.
    checks_integers: bool = False
    #: How many ops were fused into it.
    fused_ops: int = 1
    multiply_adds: Callable[[Call], int] = lambda call: 0

    #: Whether it launches nothing, because its results lie inside its inputs or the reverse.
    is_view: bool = False
    #: Whether its results may be given to it as contiguous slices of a larger tensor.
    writes_into_slices: bool = True
    #: The parameters that it reads as they lie, whatever their strides, at about its full speed.
    reads_strides: tuple[str, ...] = ()
    #: Whether it writes a result of any strides at about its full speed.
    writes_strides: bool = False
    #: The layout that a call wants. This is asked only of one whose results are all 4-d.
    blocking: Callable[[Call], Blocking] = lambda call: PLAIN
    #: Whether each index of the first axis is computed by itself. This is asked only of a call
    #: whose results, and whose inputs that are not constant, agree in the size of that axis.
    separates_images: Callable[[Call], bool] = lambda call: False
    #: The arguments that change when such a call gets a batch of one.
    for_one_image: Callable[[Call], Named] = lambda call: {}
    #: How a call makes only some rows of its one 4-d result, or None if it cannot.
    rows: Callable[[Call], Rows | None] = lambda call: None


def is_constant(operand: Any) -> bool:
    """Whether an argument of a Call is the same at every run."""
    return not hasattr(operand, "constant") or operand.constant is not None


def broadcasts_by_image(operand: Any, result: Any) -> bool:
    """Whether a broadcast argument has the result's own images, or is the same for all of them."""
    if not hasattr(operand, "constant"):
        return True
    if operand.constant is None:
        return bool(operand.ndim == result.ndim)
    return bool(operand.ndim < result.ndim or operand.shape[0] == 1)


def same_rows(call: Call) -> Rows:
    """The rule of an op that makes each row from the same row of its inputs."""
    return Rows(dict.fromkeys(call.args, Window(call.outputs[0].shape[2])))


def layer_separates_images(call: Call, x: str, weight: str, *broadcast: str) -> bool:
    """Whether a Layer has the batch in `x` alone, but for its residual and any `broadcast`."""
    args = call.args
    is_fixed = is_constant(args[weight]) and is_constant(args["bias"]) and not is_constant(args[x])
    operands = (args.get(name) for name in ("residual", *broadcast))
    return is_fixed and all(broadcasts_by_image(each, call.outputs[0]) for each in operands)


#: The traits of an elementwise formula, but for the names of its arrays.
ELEMENTWISE = Traits(
    takes_numbers=True,
    elementwise=True,
    blocking=lambda call: EITHER_LAYOUT,
    separates_images=lambda call: all(
        broadcasts_by_image(each, call.outputs[0]) for each in call.inputs
    ),
    rows=same_rows,
)
#: The traits of an array formula, but for the names of its arrays.
ON_WHOLE_ARRAYS = Traits(takes_numbers=True)
