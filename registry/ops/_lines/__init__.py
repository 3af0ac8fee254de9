"""The ops that array formulas call for work along a line: scans, selections and searches.

They are not registered. The build of `sum` has their kernels, so that packs can rely on them.
"""

from registry.core.keys import Key
from registry.dispatch.templated import Variant
from registry.ops._lines import rank, scan, search


def kernels(key: Key) -> list[Variant]:
    return [each for own in (scan, rank, search) for each in own.kernels(key)]
