"""An Operator: a function from a list of tensors and a list of numbers to a list of tensors.

It is one form of call of an op, or what some steps derive from that: a gradient, a forward
derivative or a batch. A step names tensors by their positions, and adds its own after them.
"""

import ast
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from registry.backends.interface import HOST
from registry.core.cached import cached_property
from registry.core.dtypes import Shape, phantom_array
from registry.core.errors import RegistryError, TraceError
from registry.dispatch import derived
from registry.dispatch.op import Op, Transform, definition_of, dispatcher_of, traits_of
from registry.formula.derivatives.derived import Step
from registry.torch import symbolic
from registry.torch.forms import Form, Slot, filled, to_numpy, to_torch
from registry.torch.snapshots import Snapshot, outside_capture

Tensors = Sequence[Any]
Numbers = Sequence[Any]


class Type(NamedTuple):
    """A tensor's shape and dtype. Its sizes may be symbolic."""

    shape: Shape
    dtype: torch.dtype


class Target(NamedTuple):
    """An op to call, and its arguments with a Slot for each tensor and number."""

    op: Op
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def arguments(self, tensors: Tensors, numbers: Numbers) -> tuple[Any, dict[str, Any]]:
        return filled(self.args, tensors, numbers), filled(self.kwargs, tensors, numbers)

    def with_out(self, out: Any) -> "Target":
        return self._replace(kwargs=self.kwargs | {"out": out})

    def on_phantoms(self, types: Tensors, numbers: Numbers) -> tuple[Any, dict[str, Any]]:
        """Its arguments, on arrays that take no memory."""
        phantoms = [phantom_array(tuple(x.shape), to_numpy(x.dtype)) for x in types]
        return self.arguments(phantoms, numbers)

    @property
    def runner(self) -> Any:
        return dispatcher_of(self.op).runner(HOST.place)


def operator_for(snapshot: Snapshot, text: str, steps: str = "[]") -> "Operator":
    """The Operator for a form's text, and that of its steps."""
    if (text, steps) not in snapshot.operators:
        listed = [Step(*each) for each in ast.literal_eval(steps)]
        parent = operator_for(snapshot, text, _text_of(listed[:-1])) if listed else None
        snapshot.operators[text, steps] = Operator(snapshot, text, listed, parent)
    found: Operator = snapshot.operators[text, steps]
    return found


def _text_of(steps: Sequence[Step]) -> str:
    return repr(list(map(tuple, steps)))


class Operator:
    """One form of call of a Snapshot, after some steps that derive from it."""

    def __init__(
        self, snapshot: Snapshot, text: str, steps: list[Step], parent: "Operator | None"
    ) -> None:
        self.snapshot, self.text, self.steps, self.parent = snapshot, text, steps, parent
        self.steps_text = _text_of(steps)
        self.root: Operator = parent.root if parent else self
        self.form: Form = parent.form if parent else Form(snapshot.op, text)
        #: How many tensors it takes.
        self.count: int = parent.count + steps[-1].added if parent else len(self.form.owners)
        #: The op that gives its gradients, if they are not derived.
        self.backward = None if any(each.kind != "pure" for each in steps) else snapshot.backward
        #: The Launches that have been prepared, by all that they depend on.
        self.launches: dict[Any, Any] = {}
        self._children: dict[Any, Operator] = {}

    def then(
        self, kind: Any, tensors: Sequence[int] = (), results: Sequence[int] = ()
    ) -> "Operator":
        """The Operator after one more step."""
        if (key := (kind, tuple(tensors), tuple(results))) not in self._children:
            steps = _text_of([*self.steps, Step(*key)])
            self._children[key] = operator_for(self.snapshot, self.text, steps)
        return self._children[key]

    @cached_property
    def written(self) -> list[int]:
        """The positions of the tensors that it writes to."""
        names = () if self.parent else traits_of(self.snapshot.op).mutates
        return [self.form.named[name].index_ for name in names if name in self.form.owners]

    @cached_property
    def is_formula(self) -> bool:
        """Whether any step can be applied to it. A user's template has only its gradient."""
        op = self.snapshot.op
        return bool(self.parent or traits_of(op).formula) or isinstance(op, Transform)

    def target(self, numbers: Numbers) -> Target:
        """The op that computes it, with its arguments."""
        return self.as_formula(numbers) if self.parent else Target(*self.form.call)

    def as_formula(self, numbers: Numbers) -> Target:
        """The transform that computes it, with its arguments. Its `args` are just its arrays."""
        if not self.parent:
            return self._root_formula(numbers)
        (op, args, kwargs), step = self.parent.as_formula(numbers), self.steps[-1]
        slots = [each if type(each) is Slot else None for each in args]
        step = step._replace(arrays=tuple(slots.index(Slot(True, k)) for k in step.arrays))
        if (op, step) not in self.snapshot.derived:
            self.snapshot.derived[op, step] = derived.after(op, step)
        added = [Slot(True, k) for k in range(self.parent.count, self.count)]
        return Target(self.snapshot.derived[op, step], (*args, *added), kwargs)

    def _root_formula(self, numbers: Numbers) -> Target:
        op, named, known = self.snapshot.op, self.form.named, self.snapshot.derived
        if self.form.call[0] is not op:
            return Target(*self.form.call)
        if isinstance(op, Transform) or not definition_of(op).builtin:
            if None not in known:
                known[None] = derived.as_transform(op)
            count = len(traits_of(op).arrays)
            return Target(known[None], (*named.values(),)[:count], dict([*named.items()][count:]))
        numbers = symbolic.pinned(numbers)
        if (key := (self.text, repr(numbers))) not in known:
            known[key] = derived.built_in_as_transform(
                op,
                self.count,
                lambda arrays: filled(named, arrays, numbers),
            )
        return Target(known[key], tuple(Slot(True, k) for k in range(self.count)), {})

    def is_elementwise(self, types: Tensors, numbers: Numbers) -> bool:
        """Whether its kernel broadcasts all its tensors together, and so knows no shapes."""
        op = self.snapshot.op
        if not (isinstance(op, Transform) or (self.parent and not definition_of(op).builtin)):
            return False
        if traits_of(op).mutates and (self.parent or not self._writes_whole(types)):
            return False
        target, samples = self.root.as_formula(numbers), symbolic.hints(numbers)
        scalars = [Type((), each.dtype) for each in types]
        with outside_capture():
            return not target.runner.needs_shapes(*target.on_phantoms(scalars, samples))

    def takes_any_numbers(self, types: Tensors, numbers: Numbers) -> bool:
        """Whether other values of the numbers give the same types, and read the same tensors."""
        op = self.snapshot.op
        if self.is_elementwise(types, numbers):
            return True
        if not (self.parent or isinstance(op, Transform)):
            rule, named = derived.shape_rule_of(op), self.form.named
            return rule is not None and not any(map(rule.uses, named.keys() - rule.inputs.keys()))
        if not isinstance(op, Transform) and definition_of(op).builtin:
            return False  # its formula has the numbers built in
        target = self.as_formula(numbers)
        with outside_capture():
            return not target.runner.symbolic_trace_of(*target.on_phantoms(types, numbers)).guards

    def _writes_whole(self, types: Tensors) -> bool:
        """Whether the written tensors have the shape that all broadcast to."""
        whole = types[self.written[0]].shape
        return all(
            x.shape == whole or not (x.shape or k in self.written) for k, x in enumerate(types)
        )

    def types(self, given: Tensors, numbers: Numbers) -> list[Type]:
        """The types of its results. It raises what the bare op would for a wrong call."""
        if not self.parent:
            return self._inferred(given, numbers)[: -len(self.written) or None]
        (kind, tensors, results), own = self.steps[-1], given[: self.parent.count]
        if kind == "vjp":
            return [Type(given[k].shape, given[k].dtype) for k in tensors]
        if kind == "pure":
            return self.parent._inferred(own, numbers)  # noqa: SLF001
        if kind == "jvp":
            types = self.parent.types(own, numbers)
            return [types[k] for k in results]
        items = [Type(x.shape[k in tensors :], x.dtype) for k, x in enumerate(own)]
        size = given[tensors[0]].shape[0]
        return [Type((size, *shape), dtype) for shape, dtype in self.parent.types(items, numbers)]

    def _inferred(self, given: Tensors, numbers: Numbers) -> list[Type]:
        """The types of the op's own results, and then of the tensors that it writes to."""
        target = self.target(numbers)

        def concrete(shapes: Sequence[Shape], values: Numbers) -> list[Type]:
            types = [Type(shape, x.dtype) for shape, x in zip(shapes, given, strict=True)]
            with outside_capture():
                found = target.runner.infer(*target.on_phantoms(types, values)).types
            return [Type(tuple(shape), to_torch(dtype)) for shape, dtype in found]

        shapes, hints = [tuple(each.shape) for each in given], symbolic.hints(numbers)
        if not symbolic.is_symbolic(shapes, numbers):
            return concrete(shapes, numbers)
        if not (self.is_formula or derived.shape_rule_of(self.snapshot.op)):
            return concrete(list(map(symbolic.pinned, shapes)), symbolic.pinned(numbers))
        types = concrete(list(map(symbolic.hints, shapes)), hints)
        if self.is_elementwise(given, numbers):
            outer = concrete([()] * len(given), hints)[0].shape
            found = [torch.broadcast_shapes(*shapes, outer)] * len(types)
        else:
            found = self._symbolic_shapes(given, numbers)
        return [Type(tuple(shape), x.dtype) for shape, x in zip(found, types, strict=False)]

    def _symbolic_shapes(self, given: Tensors, numbers: Numbers) -> list[Shape]:
        """The results' shapes, from a template's shape rule or else from the op's formula."""
        shapes = [tuple(each.shape) for each in given]
        if rule := derived.shape_rule_of(self.snapshot.op):
            named = filled(self.form.named, shapes, numbers)
            return rule.follow([named.pop(name) for name in rule.inputs], named)[1]
        target = self.as_formula(numbers)
        types = [Type(symbolic.hints(x.shape), x.dtype) for x in given]
        with outside_capture():
            call = target.on_phantoms(types, symbolic.hints(numbers))
            trace = target.runner.symbolic_trace_of(*call)
        args, kwargs = target.arguments(shapes, numbers)
        return list(symbolic.result_shapes(trace, [*args, *kwargs.values()]))

    def whole_shape(self, given: Tensors, numbers: Numbers) -> Shape:
        """The shape that an elementwise Operator's tensors broadcast to."""
        return self.root.then("pure").types(given, numbers)[0].shape

    def returns_sequence(self, given: Tensors, numbers: Numbers) -> bool:
        """Whether the op that computes it takes a tuple for `out`."""
        target = self.target(numbers)
        return bool(self.parent or target.runner.infer(*target.on_phantoms(given, numbers)).many)

    def reads(self, given: Tensors, numbers: Numbers) -> set[int]:
        """The tensors whose elements a derived Operator's results depend on."""
        target = self.as_formula(numbers)
        arrays = derived.arrays_read(target.op, *target.on_phantoms(given, numbers))
        slots = (target.args[k] for k in arrays if k < len(target.args))
        return {each.index_ for each in slots if type(each) is Slot and each.is_tensor}

    def explained(self, error: RegistryError) -> RegistryError:
        """The error to raise for one that was met in deriving a template's gradient."""
        op = self.snapshot.op
        if self.root.is_formula or not self.parent or not isinstance(error, TraceError):
            return error
        return TraceError(
            f"{op.name} has no gradient, since its reference cannot be traced; give custom_op an "
            f"op for it as backward=. The reason: {error}"
        )


def allocate(operator: Operator, tensors: Tensors, numbers: Numbers) -> list[Any]:
    """Empty results. Real and fake calls both get theirs here, so the two cannot disagree."""
    first = next((each for each in tensors if not each.is_cpu), tensors[0])
    is_gradient = operator.parent and operator.steps[-1].kind == "vjp"
    made = []
    for k, (shape, dtype) in enumerate(operator.types(tensors, numbers)):
        model = tensors[operator.steps[-1].arrays[k] if is_gradient else 0]
        if is_gradient and 0 in model.stride():  # it may stand for a tensor that was not saved
            model = tensors[-1]
        if model.ndim == len(shape) > 1 and not model.is_contiguous() and model.shape == shape:
            made.append(torch.empty_like(model, dtype=dtype, device=first.device))
        else:
            made.append(first.new_empty(shape, dtype=dtype))
    return made
