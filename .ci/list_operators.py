"""Rewrites the table of ONNX operators in docs/graphs.md, from the importer's own."""

import re
import sys
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
#: What the table calls the operators of each of the importer's modules.
KINDS = {
    "layers": "Convolutions and products",
    "pools": "Pools",
    "norms": "Normalizations",
    "attention": "Attention",
    "recurrent": "Recurrent layers",
    "elementwise": "Elementwise",
    "ufuncs": "Elementwise",
    "reductions": "Reductions",
    "lookups": "Indexing",
    "shapes": "Shapes and constants",
    "resizing": "Resampling",
    "sampling": "Resampling",
    "signals": "Signals",
    "sequences": "Sequences",
    "conversion": "Control",
}


def main() -> None:
    sys.path.insert(0, str(ROOT))
    from registry.onnx.operators import OPERATORS

    names = defaultdict(list)
    for name, each in sorted(OPERATORS.items()):
        module = getattr(each.convert, "func", each.convert).__module__
        names[KINDS[module.rpartition(".")[2]]].append(name)
    rows = [f"| {kind} | {' '.join(names[kind])} |" for kind in dict.fromkeys(KINDS.values())]
    table = "\n".join(["| Kind | Operators |", "|---|---|", *rows])
    page, between = ROOT / "docs/graphs.md", r"(?s)(?<=<!-- operators -->\n).*?(?=\n<!-- end -->)"
    page.write_text(re.sub(between, table, page.read_text()))


if __name__ == "__main__":
    main()
