"""The passes, in the order that they run. Each is a module with `run(net)`."""

from collections.abc import Iterable

from registry.core.errors import MissError, OutOfMemoryError
from registry.graph.ir import Net
from registry.graph.passes import (
    attention,
    buffer_reuse,
    channel_shuffle,
    concat_split_views,
    constant_folding,
    conv_activation,
    conv_concat_activation,
    conv_input_scale,
    conv_residual,
    conv_scale_bias,
    dead_code,
    elementwise_chains,
    image_by_image,
    layout_choice,
    norms,
    product_reshapes,
    row_bands,
    strided_views,
)

PASSES = {
    module.__name__.rpartition(".")[2]: module.run
    for module in (
        dead_code,
        attention,
        norms,
        constant_folding,
        conv_scale_bias,
        product_reshapes,
        conv_residual,
        conv_concat_activation,
        conv_activation,
        conv_input_scale,
        elementwise_chains,
        channel_shuffle,
        layout_choice,
        image_by_image,
        row_bands,
        concat_split_views,
        strided_views,
        buffer_reuse,
    )
}
#: The last passes, which weigh sizes. They run again for inputs of another order of magnitude.
BY_SIZE = frozenset(list(PASSES)[list(PASSES).index("image_by_image") :])


def chosen_passes(names: Iterable[str] | None) -> list[str]:
    """Check some names of passes, and put them in the order that they run. None is all."""
    wanted = list(PASSES) if names is None else [names] if isinstance(names, str) else list(names)
    for name in wanted:
        if not isinstance(name, str) or name not in PASSES:
            raise MissError(f"there is no pass {name!r}; the passes are {', '.join(PASSES)}")
    return [name for name in PASSES if name in wanted]


def apply_passes(net: Net, names: Iterable[str]) -> None:
    for net.current_pass in names:
        try:
            PASSES[net.current_pass](net)
        except MemoryError as error:
            raise OutOfMemoryError(f"{net.current_pass} ran out of memory: {error}") from None
