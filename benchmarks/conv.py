"""The distinct conv layers of some ONNX models, beside oneDNN with its weights prepacked.

oneDNN runs through torch, in the better of channels-last and its own blocked layout. To compare
AVX2 on a CPU with AVX-512, set REGISTRY_ISA=avx2 and ONEDNN_MAX_CPU_ISA=AVX2.
"""

import argparse
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import harness
import numpy as np
import onnx
import peak
import torch

import registry


class Layer(NamedTuple):
    x: tuple[int, ...]
    weight: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def __str__(self) -> str:
        window, (_, inputs, height, width) = "x".join(map(str, self.weight[2:])), self.x
        return f"{inputs}>{self.weight[0]} {height}x{width} k{window} s{self.stride[0]}"


def layers(path: Path) -> Iterator[Layer]:
    graph = onnx.shape_inference.infer_shapes(onnx.load(path, format="protobuf")).graph
    shapes = {
        each.name: tuple(axis.dim_value for axis in each.type.tensor_type.shape.dim)
        for each in (*graph.input, *graph.value_info)
    } | {each.name: tuple(each.dims) for each in graph.initializer}
    for node in graph.node:
        x, weight = [shapes.get(name, ()) for name in (*node.input, "", "")[:2]]
        if node.op_type == "Conv" and len(x) == 4 and all(x):
            given = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
            stride, dilation = (tuple(given.get(name, (1, 1))) for name in ("strides", "dilations"))
            padding = tuple(given.get("pads", (0, 0))[:2])
            yield Layer(x, weight, stride, padding, dilation, given.get("group", 1))


def onednn(layer: Layer, *arrays: Any) -> dict[str, Any]:
    x, weight, bias = map(torch.from_numpy, arrays)
    geometry = [*map(list, (layer.padding, layer.stride, layer.dilation)), layer.groups]
    last, blocked = x.contiguous(memory_format=torch.channels_last), x.to_mkldnn()
    for_last = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, list(layer.x))
    pointwise = torch.ops.mkldnn._convolution_pointwise.default
    for_blocked = torch._C._nn.mkldnn_reorder_conv2d_weight(weight.to_mkldnn(), *geometry)
    shift = bias.to_mkldnn()
    if layer.x[1] >= 8:  # an identity convolution leaves x in the layout that oneDNN prefers
        identity = torch.eye(layer.x[1])[:, :, None, None].to_mkldnn()
        blocked = torch.mkldnn_convolution(blocked, identity, None, [0, 0], [1, 1], [1, 1], 1)
    return {
        "nhwc": lambda: pointwise(last, for_last, bias, *geometry, "none", [], None),
        "blocked": lambda: torch.mkldnn_convolution(blocked, for_blocked, shift, *geometry),
    }


def measure(
    layer: Layer, threads: int, options: argparse.Namespace
) -> tuple[harness.Result, str, float, float]:
    """The times, the kind of layer, its GFLOP/s as a direct convolution, and the peak."""
    harness.use_threads(threads)
    rng = np.random.default_rng(0)
    x, weight, bias = (
        rng.standard_normal(s, "f4") for s in (layer.x, layer.weight, layer.weight[0])
    )
    layout = "nChw16c" if registry.lookup("conv2d").key.isa == "avx512" else "nChw8c"
    geometry = layer.stride, layer.padding, layer.dilation, layer.groups
    exact = torch.conv2d(
        *(torch.from_numpy(each).double() for each in (x, weight, bias)), *geometry
    )
    source = (
        x if layer.x[1] < 8 else registry.asarray(x, layout=layout)
    )  # a network's input is plain
    out = registry.asarray(np.zeros(exact.shape, "f4"), layout=layout)
    kernel = registry.lookup("conv2d", layout=layout)
    ours = kernel.bind(source, weight, bias, *geometry, winograd=not options.direct, out=out)
    peers = onednn(layer, x, weight, bias)
    results = {name: (lambda run=run: run().to_dense()) for name, run in peers.items()}
    harness.check({harness.OURS: ours, **results}, exact.numpy())
    usual = "1x1" if layer.weight[2:] == (1, 1) else "direct"
    kind = next((each for each in ("winograd", "depthwise") if each in ours.symbol), usual)
    turns = [
        (harness.race({harness.OURS: ours, **peers}, 1), peak.gflops())
        for _ in range(options.rounds)
    ]
    times = {name: min(each[name] for each, _ in turns) for name in turns[0][0]}
    speed = 2 * exact.numel() * weight[0].size / times[harness.OURS] / 1e9
    result = harness.Result(f"{layer} {kind} threads={threads}", times)
    return result, kind, speed, threads * max(limit for _, limit in turns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="ONNX files with fixed input shapes")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--match", default="", help="only layers whose label has this text")
    parser.add_argument("--every", type=int, default=1, help="only every nth layer")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--direct", action="store_true", help="turn Winograd off")
    options = parser.parse_args()
    distinct = dict.fromkeys(layer for path in options.models for layer in layers(path))
    chosen = [layer for layer in distinct if options.match in str(layer)][:: options.every]
    results, shares = [], {}
    for threads in options.threads:
        for layer in chosen:
            with torch.no_grad():
                result, kind, speed, limit = measure(layer, threads, options)
            print(f"{speed:6.1f} GFLOP/s {speed / limit:4.0%} of {limit:.0f} {result}", flush=True)
            results.append(result)
            shares.setdefault((kind, threads), []).append(speed / limit)
    kinds = dict.fromkeys(kind for kind, _ in shares)
    harness.summarize(results, ["", *(f"threads={each}" for each in options.threads), *kinds])
    for (kind, threads), own in sorted(shares.items()):
        median = statistics.median(own)
        print(f"{kind} threads={threads}: median {median:.0%} of peak, {len(own)} layers")


if __name__ == "__main__":
    main()
