"""ONNX's Attention and RotaryEmbedding."""

import math
from typing import Any

import numpy as np

from registry.core.errors import ArgumentError
from registry.graph.ir import Value, constant
from registry.onnx.operators import Context, operator
from registry.ops._products.attention import softmax_or_zeros

_SWAP_HEADS = (0, 2, 1, 3)
_INT64 = np.dtype(np.int64)


def _by_head(c: Context, x: Value, heads: int | None) -> Value:
    """x as (batch, heads, positions, a head's size)."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or not heads or heads < 0:
        raise ArgumentError(f"an input of shape {x.shape} needs four axes, or three and its heads")
    return c("transpose", c.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), _SWAP_HEADS)  # type: ignore[no-any-return]


def _where(condition: Any, x: Any, y: Any) -> Any:
    return np.where(condition, x, y)


def _masked(
    c: Context, scores: Value, mask: Any, lengths: Any, past: Any, left: int, right: int
) -> Value:
    """The scores, with -inf for keys that are masked, padding, or outside a query's window.

    Each step is a node of one operation, which is how the `attention` pass can read it.
    """
    (queries, count), conditions = scores.shape[-2:], []
    if mask and mask.dtype == bool:
        conditions.append(mask)
    elif mask:
        scores = c("add", scores, c.cast(mask, scores.dtype))
    keys, own = (c.assembler.computed(np.arange, (k,), (k,), _INT64) for k in (count, queries))
    own = c.reshape(own, (queries, 1))
    if lengths:
        lengths = c.cast(c.reshape(lengths, (lengths.size, 1, 1, 1)), _INT64)
        own = c("add", own, c("subtract", lengths, _size(c, queries)))
        conditions.append(c.apply(np.less, [keys, lengths]))
    elif past:
        own = c("add", own, _size(c, past.shape[2]))
    if left >= 0:
        conditions.append(c.apply(np.less_equal, [c("subtract", own, left), keys]))
    if right >= 0:
        conditions.append(c.apply(np.less_equal, [keys, c("add", own, right)]))
    for condition in conditions:
        scores = c.formula(_where, condition, scores, constant(np.array(-np.inf, scores.dtype)))
    return scores


def _size(c: Context, size: int) -> Value:
    return c.reshape(c.assembler.sizes([size]), ())


def _for_each_head(c: Context, x: Value, heads: int) -> Value:
    """Keys or values, each of whose heads serves a run of the queries'."""
    batch, groups, *matrix = x.shape
    if not groups or heads % groups:
        raise ArgumentError(f"{groups} heads of keys and values do not divide {heads} of queries")
    if groups == heads:
        return x
    runs = (batch, groups, heads // groups, *matrix)
    repeated = c.assembler.expand(c.reshape(x, (batch, groups, 1, *matrix)), runs)
    return c.reshape(repeated, (batch, heads, *matrix))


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
    keys, values = (_for_each_head(c, each, q.shape[1]) for each in (k, v))
    capped = products = c("matmul", q, c("transpose", keys, (0, 1, 3, 2)))
    if softcap > 0:
        capped = c("multiply", c("tanh", c("divide", products, softcap)), softcap)
    if mask and mask.ndim and (missing := k.shape[2] - mask.shape[-1]) > 0:
        mask = c("pad", mask, [0, missing], value=0 if mask.dtype == bool else -np.inf, axes=[-1])
    left, right = left_window_size, 0 if is_causal else right_window_size
    if mask or lengths or max(left, right) >= 0:
        scores = _masked(c, capped, mask, lengths, past_key, left, right)
        if scores.shape != capped.shape:
            raise ArgumentError(
                f"its mask does not broadcast to the scores of shape {capped.shape}"
            )
        weights = c(softmax_or_zeros, scores)
    else:
        scores, weights = capped, c("softmax", capped)
    y = c.cast(c("matmul", weights, values), query.dtype)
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
