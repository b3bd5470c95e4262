"""The one function with which kernels check an index."""

from __future__ import annotations

from fusion_backend.codegen import printer
from fusion_backend.codegen.plan import Planner
from fusion_backend.ir.index import Expr

_CHECKED_INDEX = """\
# The assert is compiled in unless Inductor's `assert_indirect_indexing` is off. The result is always in range.
index = tl.cast(index, tl.int64)
tl.device_assert((index >= 0) & (index < size), "index out of bounds", mask=mask)
return tl.minimum(tl.maximum(index, 0), size - 1)"""


def checked_index(planner: Planner, index: str, size: Expr, mask: str) -> str:
    """The code that gives `index`, and asserts that it is in `range(size)` wherever `mask` holds."""
    planner.define("checked_index", ["index", "size", "mask"], _CHECKED_INDEX)
    return f"checked_index({index}, {printer.expression(size)}, {mask or None})"
