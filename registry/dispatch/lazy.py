"""A transform of Dask or xarray arrays is handed to that library, so it stays lazy and labelled."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from registry.backends.interface import HOST
from registry.core import agreement, meaning
from registry.core.errors import ArgumentError, RegistryError
from registry.dispatch import arguments, chunked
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
        """`operands` are the op's positional arguments, with None where an array goes."""
        self.op, self.operands, self.scalars = op, operands, scalars

    def filled(self, arrays: Iterable[Any]) -> tuple[Any, ...]:
        rest = iter(arrays)
        return tuple(next(rest) if each is None else each for each in self.operands)

    def __call__(self, *arrays: Any) -> Any:
        result = self.op(*self.filled(arrays), **self.scalars)
        return result[0] if isinstance(result, tuple) and len(result) == 1 else result


def apply(library: str, dispatcher: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Have the library map a formula over its arrays."""
    op, names = dispatcher.op, dispatcher.definition.traits.arrays
    given = arguments.match(op.name, op.__signature__, args, kwargs)
    if given.pop("out") is not None or given.pop("stream") is not None:
        raise ArgumentError(f"out= and stream= cannot be used with {library}'s arrays")
    operands = [given.pop(name) for name in names]
    numbers = tuple(each if type(each) in (int, float) else None for each in operands)
    arrays = _checked_arrays(dict(zip(names, operands, strict=True)))
    parameters = op.__signature__.parameters
    given = {name: arguments.as_scalar(each, parameters[name]) for name, each in given.items()}
    if library == "dask.array":  # xarray calls the op at once, on any Dask arrays that it holds
        op = dispatcher.frozen()
    function = _OnBlocks(op, numbers, given)
    dtypes = [getattr(each, "dtype", None) or _first_dtype(each) for each in arrays]
    samples = function.filled(np.zeros((), dtype) for dtype in dtypes)
    runner = dispatcher.runner(HOST.place)
    if runner.needs_shapes(samples, given):
        if library == "xarray":
            raise ArgumentError(
                f"{op.name} works along axes, so xarray must be told which; call it with "
                "xarray.apply_ufunc(..., input_core_dims=, output_core_dims=, dask='allowed')"
            )
        named = dict(zip(names, function.filled(arrays), strict=True))
        return chunked.apply(
            op.name,
            named,
            function,
            lambda own: runner.shaped_trace_of(function.filled(own), given),
        )
    types, many = runner.infer(samples, given)
    module = sys.modules[library]
    for name, each in zip(names, operands, strict=True):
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
    return (result,) if many and len(types) == 1 else result


def _checked_arrays(operands: dict[str, Any]) -> list[Any]:
    """The operands that are not Python numbers. Those of other libraries become NumPy arrays."""
    named = {name: each for name, each in operands.items() if type(each) not in (int, float)}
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
