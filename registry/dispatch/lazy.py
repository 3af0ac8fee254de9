"""A transform of Dask or xarray arrays is handed to that library, so it stays lazy and labelled."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from registry.backends.interface import HOST
from registry.core import agreement, meaning
from registry.core.dtypes import phantom_array
from registry.core.errors import ArgumentError, RegistryError
from registry.dispatch import arguments, chunked, labelled
from registry.formula.structures import flattened, items_of
from registry.tensor import intake

_CLASSES = {"xarray": ("DataArray", "Dataset", "Variable"), "dask.array": ("Array",)}


def library_of(values: Iterable[Any]) -> str | None:
    """The library that some of these arrays belong to. xarray wins, since it may wrap Dask."""
    for name, classes in _CLASSES.items():
        if module := sys.modules.get(name):
            kinds = tuple(getattr(module, each, ()) for each in classes)
            if any(isinstance(each, kinds) for each in values):
                return name
    return None


class _OnBlocks:
    """The op as a function of its arrays alone. Numbers stay here, and so stay weakly typed."""

    def __init__(self, op: Any, operands: tuple[Any, ...], scalars: dict[str, Any]) -> None:
        """`operands` are the op's positional arguments, with `...` where an array goes."""
        self.op, self.operands, self.scalars = op, operands, scalars

    def filled(self, arrays: Iterable[Any]) -> tuple[Any, ...]:
        rest = iter(arrays)
        return tuple(next(rest) if each is ... else each for each in self.operands)

    def __call__(self, *arrays: Any) -> Any:
        result = self.op(*self.filled(arrays), **self.scalars)
        if items_of(result) is None:
            return result
        flattened(result, lambda each: hasattr(each, "shape"), leaves := list[Any]())
        return leaves[0] if len(leaves) == 1 else tuple(leaves)


def apply(library: str, dispatcher: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Have the library map a formula over its arrays."""
    op, names = dispatcher.op, dispatcher.definition.traits.arrays
    given = arguments.match(op.name, op.__signature__, args, kwargs)
    if given.pop("out") is not None or given.pop("stream") is not None:
        raise ArgumentError(f"out= and stream= cannot be used with {library}'s arrays")
    operands = [given.pop(name) for name in names]
    parameters, formula = op.__signature__.parameters, dispatcher.definition.formula
    named = {
        name: each
        for name, each in zip(names, operands, strict=True)
        if type(each) not in (int, float) and not formula.takes_as_option(each, parameters[name])
    }
    numbers = tuple(... if name in named else x for name, x in zip(names, operands, strict=True))
    arrays = _checked_arrays(dict(named))
    given = {name: arguments.as_scalar(each, parameters[name]) for name, each in given.items()}
    if library == "dask.array":  # xarray calls the op at once, on any Dask arrays that it holds
        op = dispatcher.frozen()
    function = _OnBlocks(op, numbers, given)
    dtypes = [getattr(each, "dtype", None) or _first_dtype(each) for each in arrays]
    samples = function.filled(np.zeros((), dtype) for dtype in dtypes)
    runner = dispatcher.runner(HOST.place)
    if runner.needs_shapes(samples, given):
        if library == "xarray":
            function.op = dispatcher.frozen()
        made = _along_axes(
            op.name,
            dict(zip(names, function.filled(arrays), strict=True)),
            function,
            lambda own: runner.shaped_trace_of(function.filled(own), given),
        )
        phantoms = (phantom_array(each.shape, each.dtype) for each in arrays)
        return runner.restructured(made, function.filled(phantoms), given)
    types, many = runner.infer(samples, given)
    module = sys.modules[library]
    for name, each in named.items():
        outer = dispatcher.definition.formula.labelled
        agreement.check_labels({name: each, **outer}, agreement.as_broadcast)
    if library == "dask.array" and any(size != 1 for size in types[0][0]):
        raise ArgumentError(
            f"{op.name} closes over an array, which Dask cannot cut into blocks; "
            "pass it as an argument"
        )
    try:
        if library == "xarray":
            options = module.get_options()
            join = options["arithmetic_join"]
            result = module.apply_ufunc(
                function,
                *arrays,
                dask="allowed",
                output_core_dims=[()] * len(types),
                join=join,
                dataset_join="inner" if join == "exact" else join,  # "exact" is of labels only
                dataset_fill_value=np.nan,
                keep_attrs=options["keep_attrs"] and "drop_conflicts",
            )
        else:
            signature = f"{','.join(['()'] * len(arrays))}->{','.join(['()'] * len(types))}"
            metas = tuple(np.empty(0, dtype) for _, dtype in types)
            meta = metas if len(metas) > 1 else metas[0]
            result = module.apply_gufunc(
                function, signature, *arrays, meta=meta, allow_rechunk=True
            )
    except ValueError as error:
        if isinstance(error, RegistryError):
            raise
        raise ArgumentError(f"{library} cannot line the arrays up: {error}") from error
    return runner.restructured((result,) if many and len(types) == 1 else result, samples, given)


def _along_axes(name: str, operands: dict[str, Any], function: _OnBlocks, trace_for: Any) -> Any:
    """Apply an array formula. The data of xarray's arrays may be Dask's."""
    dims = {own: each.dims for own, each in operands.items() if library_of([each]) == "xarray"}

    def on_data(*arrays: Any) -> Any:
        if library_of(arrays) is None:
            return function(*arrays)
        own = dict(zip(operands, function.filled(arrays), strict=True))
        return chunked.apply(name, own, function, trace_for, dims)

    if dims:
        return labelled.apply(name, operands, on_data, trace_for)
    return chunked.apply(name, operands, function, trace_for, dims)


def _checked_arrays(named: dict[str, Any]) -> list[Any]:
    """The arrays, of which those of other libraries become NumPy's."""
    others = {name: each for name, each in named.items() if library_of([each]) is None}
    agreement.check_labels(others, agreement.as_broadcast)
    for name, each in named.items():
        if name in others:
            named[name] = intake.host_array(each, name)
        else:
            for array in each.values() if isinstance(each, Mapping) else [each]:  # a Dataset
                meaning.check_numbers(array, name)
    return list(named.values())


def _first_dtype(dataset: Any) -> Any:
    return next(iter(dataset.dtypes.values()), float)
