"""What to write instead of the functions that cannot be traced, for the refusals to say."""

OUTSIDE = "do that outside the formula, and pass the result in"
_ADVICE = {
    "sort argsort partition argpartition lexsort sort_complex": "for the extremes use np.max or "
    "np.argmax, and for a rank use np.percentile; or sort outside the formula",
    "unique unique_values unique_counts argwhere trim_zeros intersect1d union1d setdiff1d": "the "
    "size of its result depends on the data; keep all the elements and use a mask",
    "vectorize frompyfunc fromiter": "use registry.vectorize for a function of one element",
    "det inv solve": "write a small case out by its elements; or " + OUTSIDE,
    "reduceat": "use np.cumsum, np.bincount or np.add.at",
    "masked_invalid masked_where MaskedArray": "use a mask with np.where, or the nan functions",
}


def advice_for(name: str) -> str:
    """What to write in the place of a function or method, by the last part of its name."""
    own = "frompyfunc" if name.endswith("(vectorized)") else name.rpartition(".")[2]
    return next((text for names, text in _ADVICE.items() if own in names.split()), OUTSIDE)
