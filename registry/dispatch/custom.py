"""Users' template ops. Their kernels get dense arrays that are apart, sizes and scalars."""

import inspect
import math
import operator
import re
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache
from numbers import Real
from typing import Annotated, Any, NamedTuple

import numpy as np

from registry.codegen.recipe import Recipe, structs
from registry.codegen.template_files import TemplateFile
from registry.core.cached import cached_property
from registry.core.dtypes import (
    CODES,
    ELEMENTS,
    NAMES,
    Array,
    DType,
    NumPyType,
    Shape,
    as_dtype,
    numpy_type,
    stand_ins,
)
from registry.core.errors import DTypeError, MissError, RangeError, SignatureError
from registry.core.keys import Layout, Place
from registry.dispatch import arguments
from registry.dispatch.op import Dispatcher, Op
from registry.dispatch.pointers import Pointers, pointers_of
from registry.dispatch.reference import NUMBERS_BY_TYPE, Draw, Reference
from registry.dispatch.runner import Args, Kwargs
from registry.dispatch.shape_rule import ShapeRule
from registry.dispatch.templated import Job, Planner, TemplateDefinition, Variant
from registry.dispatch.traits import Traits
from registry.tensor.layout import LaidOutArray
from registry.tensor.site import Site

#: Words that C, C++ or the vocabulary would not take as a struct's member, or Python as a field.
_RESERVED = """
    asm auto bool case catch char const default delete do double enum explicit export extern false
    float friend goto inline int linux long mutable namespace new operator private protected public
    register restrict short signed sizeof static struct switch template this throw true typedef
    typename typeof union unix unsigned using virtual void volatile out stream SIZE LOAD STORE REAL
""".split()
_FIXED_LOADS = "loading and storing an array of fixed dtype"
_KINDS: dict[Any, type] = {
    key: kind for kind in (bool, int, float) for key in (kind, kind.__name__)
}
#: Makes a call's scratch arrays. The checker has them made where a stray access shows.
allocate_scratch: ContextVar[Callable[[Site, Shape, NumPyType], Array]] = ContextVar(
    "allocate_scratch", default=lambda site, shape, dtype: site.empty(shape, dtype)
)


def _stored(dtype: DType) -> str:
    return "u8" if dtype == DType.bool else CODES[dtype]


def scalar_kinds(reference: Callable[..., Any]) -> dict[str, type]:
    """Each keyword-only parameter's type: its annotation, else its default's, else float."""
    kinds = {}
    for name, each in inspect.signature(reference).parameters.items():
        if each.kind == each.KEYWORD_ONLY:
            if each.default is not each.empty and not isinstance(each.default, Real):
                raise SignatureError(f"{name} must be a number or a bool, not {each.default!r}")
            kinds[name] = _KINDS.get(each.annotation) or _KINDS.get(type(each.default), float)
    return kinds


@dataclass(frozen=True, eq=False)
class UserTemplate:
    """All that `registry.template` was given."""

    name: str
    reference: Callable[..., Any]
    rule: ShapeRule
    files: Mapping[Place, tuple[TemplateFile, ...]]
    dtypes: tuple[DType, ...]
    fixed: Mapping[str, DType]
    sample: Callable[..., Mapping[str, Any]] | None

    def __post_init__(self) -> None:
        rule, parameters = self.rule, inspect.signature(self.reference).parameters
        positional = [name for name in parameters if name not in self.scalars]
        own = [parameters[name] for name in positional]
        if positional != list(rule.inputs) or any(each.default is not each.empty for each in own):
            raise SignatureError(
                f"inputs names {list(rule.inputs)}, but the function's positional parameters are "
                f"({', '.join(map(str, own))}); they must agree in order and have no defaults, "
                "and scalars go after a *"
            )
        members = [*rule.inputs, *rule.outputs, *rule.scratch, *rule.sizes, *self.scalars]
        for name in members:
            if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", str(name)) or name in _RESERVED:
                raise SignatureError(f"{name!r} cannot name a member of a C struct; rename it")
            if members.count(name) > 1:
                raise SignatureError(f"{name!r} names two of the arrays, sizes and scalars")
        if unknown := set(self.fixed) - {*rule.inputs, *rule.written}:
            raise SignatureError(f"fixed_dtypes names {unknown.pop()!r}, which is no array")
        if set(rule.inputs) <= set(self.fixed):
            raise SignatureError("fixed_dtypes must leave an input to choose the kernel's dtype")

    @cached_property
    def scalars(self) -> dict[str, type]:
        return scalar_kinds(self.reference)

    def dtype_of(self, array: str, dtype: DType) -> NumPyType:
        """An array's dtype in a kernel. Scratch holds the kernel's `real`, unless it is fixed."""
        real = NAMES[ELEMENTS[CODES[dtype]].register]
        return numpy_type(self.fixed.get(array, real if array in self.rule.scratch else dtype))

    @cached_property
    def variant(self) -> Callable[[Place, DType], Variant]:
        """From a place and a dtype to their kernel."""
        return cache(self._variant)

    def _variant(self, place: Place, dtype: DType) -> Variant:
        if not (files := self.files.get(place)):
            raise MissError(
                f"{self.name} has no template for place {place}; it has {', '.join(self.files)}"
            )
        inputs, outputs = (
            {name: as_dtype(self.dtype_of(name, dtype)) for name in arrays}
            for arrays in (self.rule.inputs, self.rule.written)
        )
        usual = {name: f"kr_{_stored(each)}" for name, each in (inputs | outputs).items()}
        pointers, retyped = pointers_of(place, dtype, inputs, outputs)
        parameters = {
            "T": _stored(dtype),
            "dtype": str(dtype),
            "pointers": pointers,
            "has_other_dtypes": any(each != dtype for each in (inputs | outputs).values()),
            # The recipe's digest is of the usual types. These differ from them only in name.
            "structs": structs(self._struct(usual | retyped)),
        }
        rules = frozenset([_FIXED_LOADS] * self._may_load_fixed(place, dtype, pointers))
        recipe = Recipe("custom", self._struct(usual), (*parameters.items(),), None, files, rules)
        # A store to bool differs from one to uint8, and the digest does not tell them apart.
        bools = [f"bool{k}" for k, name in enumerate(outputs) if self.fixed.get(name) == DType.bool]
        return Variant(recipe, (recipe.digest[:8], *bools))

    def _may_load_fixed(self, place: Place, dtype: DType, pointers: Pointers) -> bool:
        """Whether the templates may load or store an array of another dtype, and not index it."""
        text = "\n".join(each.text for each in self.files[place])
        names = [name for name, own in self.fixed.items() if own != dtype]
        is_passed_on = any(re.search(rf"(->|\.)\s*{name}\b(?!\s*\[)", text) for name in names)
        # C++ has always told pointers apart by overloading, except those of one C type.
        was_confused = place == Place.cpu or bool(pointers.distinct)
        return is_passed_on and was_confused and bool(re.search("(?i)load|store", text))

    def _struct(self, elements: Mapping[str, str]) -> Any:
        """The type of `args`, given the C type of each array's elements."""
        fields: list[tuple[str, Any]] = []
        for qualifier, arrays in ("const ", self.rule.inputs), ("", self.rule.written):
            fields += [
                (name, Annotated[Array, f"{qualifier}{elements[name]} *"]) for name in arrays
            ]
        fields += [(name, int) for name in self.rule.sizes]
        fields += [(name, float if kind is float else int) for name, kind in self.scalars.items()]
        return NamedTuple("Arguments", fields)

    def numbers(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {name: _number(name, given[name], kind) for name, kind in self.scalars.items()}

    def plan(self, job: Job, /, **given: Any) -> Any:
        """Check a call against the shape rule, and launch the kernel on dense arrays."""
        site = job.site
        laid = {name: site.laid(given[name], name) for name in self.rule.inputs}
        job.choose_dtype(*(each.array for name, each in laid.items() if name not in self.fixed))
        numbers = self.numbers(given)
        sizes, shapes = self.rule.apply([each.shape for each in laid.values()], numbers)
        scratch = dict(zip(self.rule.scratch, shapes[len(self.rule.outputs) :], strict=True))
        shapes = shapes[: len(self.rule.outputs)]
        wanted = {name: self.dtype_of(name, job.key.dtype) for name in laid}
        for name, each in laid.items():
            kinds, _ = stand_ins([each.dtype.newbyteorder("="), wanted[name]])
            if name in self.fixed and not np.can_cast(kinds[0], kinds[1]):
                raise DTypeError(f"{name} has dtype {each.dtype}; convert it to {wanted[name]}")
        dtypes = [self.dtype_of(name, job.key.dtype) for name in self.rule.outputs]
        layout = next(iter(laid.values())).layout
        many = len(shapes) > 1
        results = (
            job.outputs(shapes, layout, dtypes) if many else [job.output(shapes[0], layout, dtypes)]
        )
        variant = self.variant(job.key.place, job.key.dtype)  # types are inferred without one
        if any(map(math.prod, shapes)):
            outputs = [
                each.array
                if not each.block and _is_ready(each.array)
                else site.on_the_way_to(each, Layout.plain, "the result").array
                for each in results
            ]
            inputs = [_dense(job, each, name, wanted[name], outputs) for name, each in laid.items()]
            outputs += [
                allocate_scratch.get()(site, shape, self.dtype_of(name, job.key.dtype))
                for name, shape in scratch.items()
            ]
            struct: Any = variant.recipe.arguments
            job.launch(variant, struct(*inputs, *outputs, *sizes, *numbers.values()))
        return tuple(results) if many else results[0]

    @property
    def _axes(self) -> list[Any]:
        """The axes that the checker makes long, each in its turn."""
        return [*self.rule.named, *[...] * self.rule.batched] or [None]

    def draw(self, d: Draw) -> tuple[Args, Kwargs]:
        """The arguments of one call for `registry.check`."""
        rule, axes = self.rule, self._axes
        long = axes[d.turn % len(axes)]
        first = next(iter(rule.inputs.values()))
        rank = max(0, 5 - len(first)) if d.image else d.pick(0, 1, 1, 2)
        leading = [d.small() for _ in range(rank)]
        if long is ...:
            leading = [*leading[1:], d.length]
        sizes: dict[Any, Any] = {name: [d.length if name == long else d.small()] for name in axes}
        sizes[...] = leading
        arrays = {
            name: d.array(
                tuple(size for axis in pattern for size in sizes.get(axis, [axis])),
                self.fixed.get(name),
            )
            for name, pattern in rule.inputs.items()
        }
        given: dict[str, Any] = {}
        for name, kind in self.scalars.items():
            if kind is bool:
                given[name] = d.pick(False, True)
            elif (own := inspect.signature(self.reference).parameters[name]).default is own.empty:
                given[name] = NUMBERS_BY_TYPE[kind]
        given |= d.scalars
        if self.sample:
            with np.errstate(all="ignore"):
                given |= self.sample(d.rng, **arrays)
        args = [np.asarray(given.pop(name, own), own.dtype) for name, own in arrays.items()]
        return tuple(args), given

    def definition(self) -> TemplateDefinition:
        floats = [name for name, kind in self.scalars.items() if kind is float]
        return TemplateDefinition(
            self.name,
            self.dtypes,
            self.plan,
            lambda key: [self.variant(key.place, key.dtype)],
            {n: k for n, k in self.scalars.items() if k is not bool and not self.rule.uses(n)},
            # A kernel sees the whole batch and may reduce over it, so `...` promises no more.
            traits=Traits(arrays=tuple(self.rule.inputs)),
            reference=Reference(self.reference, self.draw, len(self._axes), floats),
            places=tuple(self.files),
        )


def user_template_op(template: UserTemplate) -> Op:
    """Make the op of a user's templates, without registering it."""
    dispatcher = Dispatcher(template.definition(), Planner)
    dispatcher.remake = user_template_op, (replace(template),)  # a copy has no cached kernels
    op = Op(dispatcher)
    op.__wrapped__ = template.reference
    return op


#: The names that stored pickles have for these.
Custom, Declaration = user_template_op, UserTemplate


def _number(name: str, given: Any, kind: type) -> Any:
    value = given[()] if isinstance(given, np.ndarray) else given
    try:
        if not isinstance(value, Real | np.bool):
            raise TypeError
        number = operator.index(value) if kind is int else kind(value)  # type: ignore[arg-type]
    except TypeError:
        hint = "; annotate it as a float" * isinstance(value, float)
        raise SignatureError(
            f"{name} must be one {kind.__name__}, not {given!r:.60}{hint}"
        ) from None
    except OverflowError:
        number = None
    if number is None or (kind is int and not -(2**63) <= number < 2**63):
        raise RangeError(f"{name} does not fit in 64 bits")
    return number


def _is_ready(array: Array) -> bool:
    return array.flags.c_contiguous and array.flags.aligned


def _dense(
    job: Job, laid: LaidOutArray, name: str, dtype: NumPyType, outputs: list[Array]
) -> Array:
    """An input as a kernel needs it: contiguous, in this dtype, and apart from the outputs."""
    array = job.site.unblocked(laid, name)
    if array.dtype == dtype and _is_ready(array) and not arguments.overlaps_any(array, outputs):
        return array
    made = job.site.empty(array.shape, dtype)
    if array.dtype == dtype:
        job.site.move(LaidOutArray(made), LaidOutArray(array))
    else:
        job.site.copy(made, array)
    return made
