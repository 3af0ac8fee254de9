"""A plan for people: as text, as a drawing, and as time by step."""

import time
from collections import Counter
from collections.abc import Mapping
from itertools import groupby

from registry.core.dtypes import Array
from registry.graph.binding import Binding
from registry.graph.ir import Net, OpNode


def _extras(node: OpNode) -> str:
    """What has been fused into a layer's epilogue."""
    if not node.traits.layer:
        return ""
    activation = node.args["activation"]
    return " +residual" * bool(node.args["residual"]) + (
        f" +{activation.func.name}" if activation else ""
    )


def _lines(binding: Binding) -> list[str]:
    return [
        f"{step.op}{_extras(node) * (step.op != 'copy')} {step.name!r} -> "
        f"{', '.join(map(repr, node.outputs))}  {step.symbol}"
        for step, node, _ in binding.launches
    ]


def _sentence(parts: tuple[str | int, ...]) -> str:
    return "".join(each if isinstance(each, str) else f"{each:,}" for each in parts)


def text(binding: Binding) -> str:
    net = binding.net
    lines = [f"Inputs: {', '.join(f'{name!r} {value}' for name, value in net.inputs.items())}"]
    lines[0] += f"; {sorted(net.by_image)} for each of {net.images} images" * (net.images > 1)
    lines += [f"Outputs: {', '.join(f'{name!r} {value}' for name, value in net.outputs.items())}"]
    lines += ["", f"Steps ({len(binding.launches)}):"]
    lines += [f"{k:5}  {line}" for k, line in enumerate(_lines(binding))]
    for name, notes in groupby(net.notes, lambda note: note[0]):
        lines += ["", f"Pass {name}:"]
        lines += [
            f"  {'made' if made else 'refused'}: {_sentence(what)}" for _, made, what in notes
        ]
    constants = {value for node in net for value in node.inputs if value.constant is not None}
    lines += ["", f"Memory: an arena of {binding.arena_bytes:,} bytes, and "]
    lines[-1] += f"{sum(each.nbytes for each in constants):,} bytes of constants before packing"
    return "\n".join(lines) + "\n"


def step_times(binding: Binding, inputs: Mapping[str, Array], runs: int = 10) -> list[float]:
    """Each step's best time over several runs in order, so that caches are as in a real run.

    The plan must not be running meanwhile.
    """
    best = [float("inf")] * len(binding.launches)
    for _ in range(runs):
        binding.take(inputs, binding.executor)  # later values have overwritten them
        binding.take_image(inputs, 0)
        for k, launch in enumerate(binding.launches):
            started = time.perf_counter()
            launch.run()
            binding.executor.finish()
            best[k] = min(best[k], time.perf_counter() - started)
    return best


def profile(binding: Binding, inputs: Mapping[str, Array]) -> str:
    best = step_times(binding, inputs)
    total, by_op = sum(best) or 1.0, Counter[str]()
    for (step, *_), seconds in zip(binding.launches, best, strict=True):
        by_op[step.op] += seconds  # type: ignore[assignment]
    rows = [
        *zip(_lines(binding), best, strict=True),
        *by_op.most_common(),
        ("all steps", sum(best)),
    ]
    return "".join(f"{own * 1e6:10.1f} us {own / total:6.1%}  {line}\n" for line, own in rows)


def _quoted(*lines: str) -> str:
    """Lines as a DOT string, escaped so that no name of the user's can end it."""
    escaped = (ascii(line)[1:-1].replace("\\", "\\\\").replace('"', '\\"') for line in lines)
    return '"' + "\\n".join(escaped) + '"'


def drawing(nets: dict[str, Net]) -> str:
    """The graphs side by side in the DOT language, without their constants."""
    lines = ["digraph {", "  node [shape=box]"]
    for number, (title, net) in enumerate(nets.items()):
        lines += [f"  subgraph cluster_{number} {{", f"    label={_quoted(title)}"]
        sources = {}
        for k, (name, value) in enumerate(net.inputs.items()):
            sources[value] = f"in{number}_{k}"
            lines.append(f"    {sources[value]} [shape=ellipse, label={_quoted(name)}]")
        boxes = [
            (
                node.op.name + _extras(node),
                node.name,
                node.inputs,
                node.outputs,
                node.traits.is_view,
            )
            for node in net
        ]
        boxes += [("output", name, [value], [], False) for name, value in net.outputs.items()]
        for k, (label, name, inputs, outputs, is_view) in enumerate(boxes):
            own, style = f"n{number}_{k}", ", style=dashed" * is_view
            lines.append(f"    {own} [label={_quoted(label, name)}{style}]")
            for value in filter(sources.__contains__, inputs):
                lines.append(f"    {sources[value]} -> {own} [label={_quoted(repr(value))}]")
            sources.update(dict.fromkeys(outputs, own))
        lines.append("  }")
    return "\n".join([*lines, "}\n"])
