"""ONNX's Attention and RotaryEmbedding."""

import math
from typing import Any

import numpy as np

from registry.core.errors import ArgumentError
from registry.graph.ir import Value
from registry.onnx.operators import Context, operator

_SWAP_HEADS = (0, 2, 1, 3)


def _by_head(c: Context, x: Value, heads: int | None) -> Value:
    """x as (batch, heads, positions, a head's size)."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or not heads or heads < 0:
        raise ArgumentError(f"an input of shape {x.shape} needs four axes, or three and its heads")
    return c("transpose", c.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), _SWAP_HEADS)  # type: ignore[no-any-return]


def _capped(scores: Any, *, cap: float) -> Any:
    return np.tanh(scores / cap) * cap


def _masked(
    scores: Any,
    mask: Any = None,
    lengths: Any = None,
    past: Any = None,
    *,
    left: int = 0,
    right: int = 0,
    has_left: bool = False,
    has_right: bool = False,
) -> Any:
    """The scores, with -inf for keys that are masked, padding, or outside a query's window."""
    queries, keys = scores.shape[-2:]
    if mask is not None and mask.dtype == bool:
        scores = np.where(mask, scores, -np.inf)
    elif mask is not None:
        scores = scores + mask.astype(scores.dtype)
    own = np.arange(queries)[:, None]
    if lengths is not None:
        own = own + (lengths[:, None, None, None] - queries)
        scores = np.where(np.arange(keys) < lengths[:, None, None, None], scores, -np.inf)
    elif past is not None:
        own = own + past
    if has_left:
        scores = np.where(np.arange(keys) >= own - left, scores, -np.inf)
    if has_right:
        scores = np.where(np.arange(keys) <= own + right, scores, -np.inf)
    return scores


def _softmax_or_zeros(scores: Any) -> Any:
    """A query that may attend to no key gets zeros, and not NaN."""
    top = scores.max(-1, keepdims=True, initial=-np.inf)
    terms = np.exp(scores - np.where(top == -np.inf, 0, top))
    total = terms.sum(-1, keepdims=True)
    return terms * (1 / np.where(total == 0, 1, total))


def _product_by_group(c: Context, x: Value, shared: Value) -> Value:
    """x @ shared, where each of the second's heads serves a run of the first's."""
    (batch, heads, rows, depth), groups = x.shape, shared.shape[1]
    if not groups or heads % groups:
        raise ArgumentError(f"{groups} heads of keys and values do not divide {heads} of queries")
    y = c("matmul", c.reshape(x, (batch, groups, heads // groups * rows, depth)), shared)
    return c.reshape(y, (batch, heads, rows, shared.shape[3]))


@operator("Attention", outputs=4, qk_matmul_output_mode=range(4))
def _attention(
    c: Context,
    query: Value,
    key: Value,
    value: Value,
    mask: Any = None,
    past_key: Any = None,
    past_value: Any = None,
    lengths: Any = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,  # it is never computed in less than float32
) -> Any:
    if (past_key is None) != (past_value is None) or (past_key and lengths):
        raise ArgumentError("it takes both past keys and past values, or lengths, or neither")
    q, k, v = _by_head(c, query, q_num_heads), *(_by_head(c, x, kv_num_heads) for x in (key, value))
    if past_key:
        k, v = c("concat", [past_key, k], 2), c("concat", [past_value, v], 2)
    q = c("multiply", q, 1 / math.sqrt(q.shape[3]) if scale is None else scale)
    products = _product_by_group(c, q, c("transpose", k, (0, 1, 3, 2)))
    capped = c.formula(_capped, products, cap=softcap) if softcap > 0 else products
    if mask and mask.ndim and (missing := k.shape[2] - mask.shape[-1]) > 0:
        mask = c("pad", mask, [0, missing], value=0 if mask.dtype == bool else -np.inf, axes=[-1])
    left, right = left_window_size, 0 if is_causal else right_window_size
    if mask or lengths or max(left, right) >= 0:
        past = past_key and c.reshape(c.assembler.sizes(past_key.shape[2:3]), ())
        window = {"left": left, "right": right, "has_left": left >= 0, "has_right": right >= 0}
        scores = c.formula(_masked, capped, mask, lengths, past, **window)
        if scores.shape != capped.shape:
            raise ArgumentError(
                f"its mask does not broadcast to the scores of shape {capped.shape}"
            )
        weights = c.formula(_softmax_or_zeros, scores)
    else:
        scores, weights = capped, c("softmax", capped)
    y = c.cast(_product_by_group(c, weights, v), query.dtype)
    if query.ndim == 3:
        y = c.reshape(c("transpose", y, _SWAP_HEADS), (*query.shape[:2], y.shape[1] * y.shape[3]))
    return [y, k, v, (products, capped, scores, weights)[qk_matmul_output_mode]]


def _rotated(
    x: Any, cos: Any, sin: Any, positions: Any = None, *, heads_first: bool, interleaved: bool
) -> Any:
    """Rotate as many pairs of each head's first elements as the tables have columns."""
    if positions is not None:
        cos, sin = cos[positions], sin[positions]
    half, (cos, sin) = (
        cos.shape[-1],
        (np.expand_dims(k, -3 if heads_first else -2) for k in (cos, sin)),
    )
    part, rest = x[..., : 2 * half], x[..., 2 * half :]
    a, b = (
        (part[..., ::2], part[..., 1::2]) if interleaved else (part[..., :half], part[..., half:])
    )
    pair = [cos * a - sin * b, sin * a + cos * b]
    parts = [np.stack(pair, -1).reshape(part.shape)] if interleaved else pair
    return np.concatenate([*parts, rest] if rest.shape[-1] else parts, -1)


@operator("RotaryEmbedding")
def _rotary_embedding(
    c: Context,
    x: Value,
    cos: Value,
    sin: Value,
    positions: Any = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Any:
    if x.ndim != 4 and (x.ndim != 3 or not num_heads):
        raise ArgumentError(f"an input of shape {x.shape} needs four axes, or three and its heads")
    heads = x if x.ndim == 4 else c.reshape(x, (*x.shape[:2], num_heads, x.shape[2] // num_heads))  # type: ignore[operator]
    if not 2 * cos.shape[-1] == (rotary_embedding_dim or heads.shape[3]) <= heads.shape[3]:
        raise ArgumentError(f"its tables of shape {cos.shape} do not fit heads of {heads.shape[3]}")
    options = {"heads_first": x.ndim == 4, "interleaved": bool(interleaved)}
    return c.reshape(c.formula(_rotated, heads, cos, sin, positions, **options), x.shape)
