"""What the CPU's convolutions share: register tiles, and weights packed into panels for them."""

from registry.core.dtypes import Array, DType, computed_as, numpy_type
from registry.core.keys import Isa, Key, Precision
from registry.dispatch.templated import Job
from registry.ops._image import lanes_of
from registry.tensor.layout import LaidOutArray

#: A thread's band of the input stays in a second-level cache.
BAND_BYTES = 160 * 2**10
#: Every band reads all the weights, so a band has at least so many pixels even if it is large.
FEWEST_PIXELS, MOST_PIXELS = 64, 448
#: The depth of a panel that is used at a time, so that its weights stay in the cache, and its sums,
#: which start from zero, round little.
CHUNK = 256
#: Fewer input channels gain little from bfloat16, and are often pixels or positions.
_FEWEST_PAIRED = 16


def has_pairs(key: Key) -> bool:
    """Whether there are kernels that multiply pairs of bfloat16; see templates/cpu/factors.j2."""
    return key.dtype == DType.float32 and key.isa == Isa.avx512


def is_paired(job: Job, inputs: int) -> bool:
    """Whether to use those on a depth of so many channels."""
    suits = inputs >= _FEWEST_PAIRED and inputs % 2 == 0
    return job.site.precision == Precision.bfloat16 and has_pairs(job.key) and suits


def is_tuned(key: Key) -> bool:
    """Whether a key computes in float32, on an ISA with fused multiply-adds."""
    return key.dtype != DType.float64 and key.isa not in (None, Isa.baseline)


def _heights(key: Key) -> tuple[tuple[int, ...], ...]:
    """The register tiles: for each width in vectors, the heights in pixels."""
    if not is_tuned(key):
        return ((1, 4),) * 2
    return ((1, 4, 5, 6),) * 4 if key.isa == Isa.avx512 else ((1, 4, 5, 6), (1, 4, 5, 6), (1, 3, 4))


def tile_parameters(key: Key) -> dict[str, object]:
    return {"heights": _heights(key), "tuned": is_tuned(key)}


def pieces(count: int, piece: int) -> int:
    return -(-count // piece)


def even(count: int, most: int) -> int:
    """The size of the fewest equal pieces that are no larger than `most`."""
    return pieces(count, pieces(count, max(most, 1)))


def pitch_of(channels: int, per_step: int) -> int:
    """Pixels a multiple of 1 KiB apart would crowd into a few sets of the cache."""
    return channels + 16 * per_step * (channels % (256 * per_step) == 0)


def panel_of(job: Job, outputs: int) -> int:
    return even(pieces(outputs, lanes_of(job.key)), len(_heights(job.key)))


def in_pairs(job: Job, packed: Array, outputs: int, panel: int) -> Array:
    """Packed weights in bfloat16, with each output's weights for two inputs side by side."""
    lanes = lanes_of(job.key)
    padded, wide = pieces(outputs, lanes) * lanes, panel * lanes
    paired = job.site.executor.aligned(packed.shape, numpy_type(DType.bfloat16))
    split = packed.shape[-1] // padded * (outputs // wide * wide)
    for part, room in (slice(split), wide), (slice(split, None), padded - outputs // wide * wide):
        if packed[..., part].size:
            to = paired[..., part].reshape(*packed.shape[:-1], -1, room, 2)
            source = packed[..., part].reshape(*packed.shape[:-1], -1, 2, room)
            job.site.move(LaidOutArray(to.swapaxes(-1, -2)), LaidOutArray(source))
    return paired


def pack_weights(job: Job, weights: Array, panel: int, paired: bool = False) -> Array:
    """[batch][group][panel][height][width][input][the panel's outputs], padded to whole vectors."""
    site, lanes = job.site, lanes_of(job.key)
    batches, groups, outputs, inputs, height, width = weights.shape
    padded, wide, depth = pieces(outputs, lanes) * lanes, panel * lanes, inputs * height * width
    packed = site.executor.aligned((batches, groups, padded * depth), computed_as(job.dtype))
    whole = outputs // wide * wide
    for low, high, room in (0, whole, wide), (whole, outputs, padded - whole):
        if low == high:
            continue
        count, used = pieces(high - low, room), min(high - low, room)
        to = packed[:, :, low * depth :][:, :, : count * room * depth]
        to = to.reshape(batches, groups, count, height, width, inputs, room)
        if used < room:
            site.clear(to[..., used:])
        source = weights[:, :, low:high].reshape(
            batches, groups, count, used, inputs, height, width
        )
        site.move(LaidOutArray(to[..., :used]), LaidOutArray(source.transpose(0, 1, 2, 5, 6, 4, 3)))
    return in_pairs(job, packed, outputs, panel) if paired else packed
