"""Runs one case of an op, and judges its results."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial, reduce
from typing import Any

import numpy as np

from registry.backends.interface import HOST
from registry.checking import array_formulas, calls, catalogue, expectation, gradients, scalars
from registry.checking.catalogue import Case
from registry.checking.differences import slopes
from registry.checking.expectation import mapped
from registry.checking.formulas import reference_of
from registry.core.dtypes import (
    FLOAT16,
    INEXACT,
    Array,
    DType,
    is_complex,
    is_half,
    is_inexact,
    numpy_type,
    part_of,
)
from registry.core.errors import (
    BuildError,
    CheckError,
    DTypeError,
    LaunchError,
    NoCompilerError,
    RangeError,
    RegistryError,
    TraceError,
)
from registry.core.keys import Isa, Key, Layout, Place
from registry.dispatch.op import (
    Op,
    definition_of,
    dispatcher_of,
    formula_of,
    gradient_of,
    has_gradient,
    traits_of,
)
from registry.dispatch.reference import SPANS
from registry.dispatch.runner import Args, Inferred, Kwargs, Runner


class Checker:
    """Checks an op, and a formula's gradient with it. Given a gradient, it checks that alone."""

    def __init__(self, op: Op) -> None:
        forward = dispatcher_of(op).forward
        self._only_gradient = forward is not None
        #: The op whose reference is used.
        self.forward = forward or op
        self._reference = definition_of(self.forward).reference or reference_of(
            formula_of(self.forward)
        )
        self._engine, self._scales = cache(self._make_engine), cache(self._typical)

    def cases(self, key: Key) -> Iterator[Case]:
        if not self._only_gradient:
            yield from catalogue.of_values(key, self._reference)
        if has_gradient(self.forward) and key.dtype in INEXACT:
            yield from catalogue.of_gradient(key, self._reference)

    def described(self, case: Case) -> str:
        args, kwargs = mapped(lambda x: f"{x.dtype}{list(x.shape)}", self.draw(case))
        words = [*map(str, args), *(f"{name}={value}" for name, value in kwargs.items())]
        through = " and a dout for each result, through .grad" * case.is_gradient
        return f"({', '.join(words)}){through}; {case.description}"

    def run(self, case: Case) -> bool:
        """Run a case, and say whether it applied. It raises CheckError if the kernel is wrong."""
        try:
            return self._run_gradient(case) if case.is_gradient else self._run_values(case)
        except NoCompilerError:  # a pack need hold no gradient, nor a float for an int's default
            if self._only_gradient or not (case.is_gradient or case.kind == "scalars"):
                raise
        except (DTypeError, RangeError, TraceError):  # these dtypes or options have no gradient
            if not case.is_gradient:
                raise
        except LaunchError:  # a kernel may refuse a scalar by its status
            if case.kind != "scalars":
                raise
        return False

    def _make_engine(self, place: Place, isa: Isa | None, of_gradient: bool = False) -> Runner:
        op = gradient_of(self.forward) if of_gradient else self.forward
        return dispatcher_of(op).make_runner(place, isa)

    def draw(self, case: Case) -> tuple[Args, Kwargs]:
        return self._reference.draw(case.choices(self._reference))

    def _accepted(self, case: Case) -> tuple[Args, Kwargs, Inferred] | None:
        """The case's arguments and the types of the op's results, if the op takes them."""
        try:
            args, kwargs = self.draw(case)
            if not self._is_in_domain(case, args, kwargs):
                return None
            return args, kwargs, self._engine(HOST.place, Isa.baseline).infer(args, kwargs)
        except BuildError:
            raise
        except RegistryError:
            return None

    def _is_in_domain(self, case: Case, args: Args, kwargs: Kwargs) -> bool:
        """Whether the reference is as well defined at the case's scalars as at the usual ones."""
        choices, function = case.choices(self._reference), self._reference.function
        if not choices.scalars or not (trouble := scalars.trouble(function, args, kwargs)):
            return True
        usual = self._reference.draw(replace(choices, scalars={}))
        return scalars.ERROR not in trouble and trouble <= scalars.trouble(function, *usual)

    def _typical(self, dtype: DType, turn: int) -> list[float]:
        """The usual size of each result, as a lone small one hides the terms that cancelled."""
        key = Key("", HOST.place, dtype, Layout.plain, None)
        try:
            args, kwargs = self.draw(Case(key, "end", catalogue.USUAL_LENGTH, turn))
            exact = expectation.references(self._reference.function, args, kwargs)[0]
        except Exception:
            return []
        return list(map(expectation.typical, exact))

    def _run_values(self, case: Case) -> bool:
        if not (accepted := self._accepted(case)):
            return False
        args, kwargs, (types, many) = accepted
        reference, key = self._reference, case.key
        arrays = [each for each in args if isinstance(each, np.ndarray)]
        numerics, varied = reference.numerics(args, kwargs), case.choices(reference).scalars
        if varied and numerics.rounding.itemsize < 8 and any(x.itemsize == 1 for x in arrays):
            return False  # NumPy takes a function of bytes in float16, too coarsely to judge by
        try:
            versions = expectation.references(reference.function, args, kwargs)
        except Exception as error:
            if case.length == 0:
                return False  # NumPy refuses the maximum of nothing, for one
            raise CheckError(f"the reference raised {type(error).__name__}: {error}") from error
        shapes, expected = [shape for shape, _ in types], [each.shape for each in versions[0]]
        if len(shapes) != len(expected) or (
            shapes != expected and not traits_of(self.forward).elementwise
        ):
            raise CheckError(f"the op gives shapes {shapes}, but the reference {expected}")
        nearby = scalars.moved(reference.function, args, kwargs, varied)
        forms = [(each.shape, each.dtype.kind) for each in versions[0]]
        versions += [own for own in nearby if [(k.shape, k.dtype.kind) for k in own] == forms]
        if numerics.jumps and (halves := [x.dtype for x in arrays if is_half(x.dtype)]):
            if FLOAT16 in halves and max(varied.values(), default=0) > float(np.finfo(FLOAT16).max):
                return False  # the scalar is infinite where it decides a branch, and only there
            versions += expectation.in_halves(reference.function, args, kwargs)
        blanks = [calls.unwritten(case, *each) for each in types]
        results = calls.call(self._engine(key.place, key.isa), case, args, kwargs, blanks, many)
        if results is None:
            return False
        scales = self._scales(key.dtype, case.turn % reference.turns)
        magnified = scalars.magnification(varied)
        for k, (got, *exact) in enumerate(zip(results, *versions, strict=True)):
            scale = magnified * max([expectation.typical(exact[0]), *scales[k : k + 1]])
            computing = expectation.precision((args, kwargs), got.dtype)
            wrong = expectation.wrong(got, exact, scale, computing)
            if varied and got.dtype.kind in "iu":  # a large scalar's rounding spans many integers
                wrong = wrong & ((got < reduce(np.fmin, exact)) | (got > reduce(np.fmax, exact)))
            if wrong.any():
                name = f"output {k}" if many else "the output"
                raise CheckError(_explained(name, got, exact[0], wrong, blanks[k]))
        return True

    def _run_gradient(self, case: Case) -> bool:
        if not (accepted := self._accepted(case)):
            return False
        arrays, kwargs, (types, _) = accepted
        reference, key, count, shape = self._reference, case.key, len(arrays), types[0][0]
        engine = self._engine(key.place, key.isa, True)
        douts = replace(
            case.choices(reference), rng=np.random.default_rng(case.turn), span=SPANS[0]
        )
        has_shapes = self._engine(HOST.place, Isa.baseline).needs_shapes(arrays, kwargs)
        real = part_of(numpy_type(key.dtype))
        args = (
            *arrays,
            *(
                douts.array(own if has_shapes else shape, dtype if is_complex(dtype) else real)
                for own, dtype in types
            ),
        )

        def blank(x: Any) -> Any:
            has_gradient = isinstance(x, np.ndarray) and is_inexact(x.dtype)
            return calls.unwritten(case, x.shape, x.dtype) if has_gradient else None

        def gradient(case: Case, given: Sequence[Array]) -> Any:
            blanks = list(map(blank, given[:count]))
            return calls.call(engine, case, (*given,), kwargs, blanks, count > 1)

        def differences(given: Sequence[Array]) -> Any:
            function = partial(reference.function, **kwargs)
            arrays, douts = given[:count], given[count:]
            return slopes(function, arrays, douts, lambda own: reference.numerics(own, kwargs))

        if (results := gradient(case, args)) is None:
            return False
        names = gradient_of(self.forward).__signature__.parameters
        if has_shapes or any(map(np.iscomplexobj, args)):
            if case.way != "special" and case.length:
                function = partial(reference.function, **kwargs)
                named = dict(zip(names, args, strict=False))
                array_formulas.check_gradient(function, partial(gradient, case), named, count)
            return True
        whole = {name: np.broadcast_to(x, shape) for name, x in zip(names, args, strict=False)}
        plain = case._replace(key=replace(key, layout=Layout.plain), kind="end")
        terms = gradients.checked_terms(partial(gradient, plain), differences, whole)
        for name, got, own in zip(names, results, terms, strict=False):
            if got is None:
                continue
            exact, wrong = gradients.wrong_sums(got, own, expectation.precision(args, got.dtype))
            if wrong.any():
                what = f"the gradient of {name}"
                raise CheckError(_explained(what, got, exact, wrong, blank(got)))
        return True


def _explained(name: str, got: Array, exact: Array, wrong: Array, unwritten: Array) -> str:
    at = tuple(map(int, np.argwhere(wrong)[0]))
    wanted = np.broadcast_to(exact, got.shape)[at]
    found = "was never written" if got[at] == unwritten[at] else f"is {got[at]}"
    return (
        f"{name} {found} at {list(at)}, and should be {wanted}; "
        f"{wrong.sum()} of {wrong.size} elements are wrong"
    )
