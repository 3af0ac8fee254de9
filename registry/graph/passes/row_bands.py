"""Runs consecutive layers of a large image band by band, so that what lies between stays cached.

Only the last layer of such a run has its whole result. Where the windows of two bands meet, the
layers before it compute the same rows for both.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise

from registry.backends.interface import backend_for
from registry.core.tape import greatest, hold_magnitude, present, same
from registry.dispatch.traits import Role, Rows, Span
from registry.graph.ir import VIEW, Net, OpNode, Value, mapped, values_in
from registry.graph.passes.image_by_image import CACHE_BYTES, LAUNCH_BYTES
from registry.tensor.layout import LaidOutArray

#: A smaller tensor and its neighbours fit the last cache, and threads would lose by short launches.
LARGE_BYTES = 2 * CACHE_BYTES
#: A band's share of a run's largest tensor.
BAND_BYTES = CACHE_BYTES
#: Fetching a byte from memory takes about as long as this many multiply-adds.
_PRODUCTS_A_BYTE = 4
#: Each band fetches the weights, which packing may enlarge, and packs them when it is bound.
_WEIGHT_COST = 8
_LONGEST_RUN, _MOST_BANDS = 16, 256
#: Bands end where Winograd's tiles do.
_ROWS_AT_ONCE = 4

Rules = dict[OpNode, Rows]


def _rows_of(node: OpNode) -> Rows | None:
    """The node's rule, without the parameters that are absent or broadcast along the rows."""
    [y, *others] = node.outputs
    if others or y.ndim != 4 or not y.size or not (rule := node.traits.rows(node)):
        return None
    windows = {}
    for name, window in rule.windows.items():
        values = values_in(node.args.get(name))
        if any(each.shape[-2:-1] == (window.size,) for each in values):
            if any(each.ndim != 4 or each.constant is not None or not each.size for each in values):
                return None
            windows[name] = window
    return rule._replace(windows=windows)


def _work(node: OpNode) -> float:
    """The node's cost, in the unit of all costs here: the time that a byte takes from memory."""
    products, nbytes = present((node.traits.multiply_adds(node), node.outputs[0].nbytes))
    return float(products / _PRODUCTS_A_BYTE + nbytes / 2)


def _steps(last: OpNode, rules: Rules) -> tuple[int, int]:
    """The rows between the places where a run's result may be cut, and how often they fit."""
    step = _ROWS_AT_ONCE * rules[last].factor
    return step, last.outputs[0].shape[2] // step


def _runs(
    nodes: list[OpNode], rules: Rules, outputs: set[Value]
) -> Iterator[tuple[float, int, int]]:
    """Yield the gain, length and number of bands of each run that ends with the last node."""
    overlap = {nodes[-1].outputs[0]: 0.0}  # the rows that two bands both need
    inside, whole, joined = set[OpNode](), set[Value](), set[Value]()
    saved, largest, per_band = 0, 0, 0.0
    for node in reversed(nodes):
        if node not in rules:
            return
        [y], (windows, factor, _) = node.outputs, rules[node]
        if inside:
            if y not in overlap or y in whole or y in outputs or not inside.issuperset(y.readers):
                return
            largest = max(largest, nbytes := present(y.nbytes))
            saved += nbytes * (1 + len(y.readers)) * (nbytes > LARGE_BYTES and y not in joined)
        inside.add(node)
        joined.discard(y)
        joined.update(node.inputs if node.traits.role in (Role.JOIN, Role.PICK) else ())
        per_band += LAUNCH_BYTES + _work(node) * overlap[y] / present(y.shape[2])
        for name, given in node.args.items():
            for value in values_in(given):
                if window := windows.get(name):
                    own = overlap[y] / factor * window.stride + window.span - window.stride
                    overlap[value] = max(overlap.get(value, 0), own)
                else:
                    whole.add(value)
                    per_band += _WEIGHT_COST * present(value.nbytes)
        bands = min(-(-largest // BAND_BYTES), present(_steps(nodes[-1], rules)[1]), _MOST_BANDS)
        if bands > 1:
            copied = 2 * sum(
                present(k.nbytes) for k in joined
            )  # into a concat, from outside the run
            yield saved - copied - (bands - 1) * per_band, len(inside), bands


def _chosen(
    nodes: list[OpNode], rules: Rules, outputs: set[Value]
) -> list[tuple[list[OpNode], int]]:
    """The nodes cut into the runs that gain most in all, each with its number of bands."""
    best = [(0.0, 0, 0)]  # for each prefix: its gain, and the length and bands of its last run
    for end in range(1, len(nodes) + 1):
        runs = _runs(nodes[max(end - _LONGEST_RUN, 0) : end], rules, outputs)
        totals = [(best[end - count][0] + gain, count, bands) for gain, count, bands in runs]
        best.append(max([(best[-1][0], 1, 1), *totals], key=lambda each: each[0]))
    chosen, end = [], len(nodes)
    while end:
        _, count, bands = best[end]
        chosen.append((nodes[end - count : end], bands))
        end -= count
    return chosen[::-1]


def _like(value: Value, rows: Span) -> Value:
    shape = (*value.shape[:2], rows.length, value.shape[3])
    return replace(value, shape=shape, producer=None, readers={}, parent=None, view=None)


def _inside(whole: Value, rows: Span, first: int = 0) -> Value:
    """A view of some rows of an image. `whole` holds the image from row `first` on."""
    taken = slice(rows.start - first, rows.stop - first)
    return replace(
        _like(whole, rows), parent=whole, view=partial(LaidOutArray.part, axis=2, taken=taken)
    )


def _add_band(net: Net, nodes: list[OpNode], rules: Rules, rows: Span) -> Value:
    """Add the nodes that make some rows of a run's result, and return those rows."""
    [result] = nodes[-1].outputs
    needed = {result: rows}
    for node in reversed(nodes):
        [y], rule = node.outputs, rules[node]
        needed[y] = rule.made(needed[y])
        for name in rule.windows:
            read = rule.read(name, needed[y])
            for value in values_in(node.args[name]):
                known = needed.get(value, read)
                needed[value] = Span(min(read.start, known.start), max(read.stop, known.stop))
    made: dict[Value, Value] = {}

    def band_of(value: Value, rows: Span) -> Value:
        source, first = (made[value], needed[value].start) if value in made else (value, 0)
        if same(source.shape[2], rows.length):
            return source
        view = OpNode(VIEW, {"x": source}, [_inside(source, rows, first)], value.name)
        return net.add(view).outputs[0]

    for node in nodes:
        [y], rule = node.outputs, rules[node]
        args = node.args | rule.for_band(needed[y])
        for name in rule.windows:
            args[name] = mapped(partial(band_of, rows=rule.read(name, needed[y])), args[name])
        made[y] = _inside(y, rows) if y is result else _like(y, needed[y])
        net.add(OpNode(node.op, args, [made[y]], node.name))
    return made[result]


def run(net: Net) -> None:
    if not backend_for(net.place).works_in_cache:
        return
    images = (y.nbytes for node in net for y in node.outputs if y.ndim == 4)
    hold_magnitude(largest := greatest(0, *images), LARGE_BYTES)
    if present(largest) <= LARGE_BYTES:
        return
    rules = {node: rule for node in net if (rule := _rows_of(node))}
    for nodes, bands in _chosen(list(net), rules, set(net.outputs.values())):
        last = nodes[-1]
        step, count = _steps(last, rules) if bands > 1 else (0, 0)
        if count >= bands > 1:
            cuts = [*(count * k // bands * step for k in range(bands)), last.outputs[0].shape[2]]
            parts = [_add_band(net, nodes, rules, Span(*each)) for each in pairwise(cuts)]
            net.note(f"the {len(nodes)} nodes up to {last} run in {bands} bands of rows")
            for node in nodes[:-1]:
                net.remove(node)
            net.change(last, VIEW, {"xs": parts})
            net.has_bands = True
        net.add(last)
