"""Times every row of the contraction kernels' tile table on the benchmark's shapes.

    python -m tools.tune_einsum "einsum/bmk/*"

This shows whether the table picks the right row. `python -m tools.tune "einsum/*"` tunes the rows themselves.
"""

from __future__ import annotations

import argparse
import dataclasses
import fnmatch
from collections.abc import Callable

import torch
from tabulate import tabulate

from fusion_backend.codegen.device import describe
from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.lowerings.einsum import tiles
from fusion_backend.lowerings.einsum.contraction import Contraction
from fusion_backend.lowerings.einsum.product import Product
from fusion_backend.lowerings.einsum.tiles import Tables
from tools.cases.einsum import EXPRESSIONS, cases
from tools.measure import Replay, input_sets


def pinned(
    expr: str, a: torch.Tensor, b: torch.Tensor, tables: Tables | None,
    precision: torch.dtype | None = None, dtype: torch.dtype | None = None, invariant: bool = False,
) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:  # fmt: skip
    """`expr` for operands like `a` and `b`, with its tile taken from `tables`."""
    left, right, result = expr.replace("->", ",").split(",")
    axes = {label: Axis(label, size) for label, size in zip(left + right, a.shape + b.shape, strict=True)}
    buffers = Buffer("a", tuple(a.shape), a.dtype), Buffer("b", tuple(b.shape), b.dtype)
    product = Product(
        buffers[0][tuple(axes[label] for label in left)],
        buffers[1][tuple(axes[label] for label in right)],
        tuple(axes[label] for label in result),
        tuple(axis for label, axis in axes.items() if label not in result),
        precision or a.dtype,
        invariant=invariant,
        tables=tables,
    )
    op = Contraction(buffers, product, tm.cast(product.total, dtype or product.dtype))
    return lambda a, b: op(a, b)[0]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="?", default="*", help="a shell pattern for case names")
    pattern = parser.parse_args().cases
    if not torch.cuda.is_available():
        parser.error("tuning needs a CUDA GPU, and there is none")
    for case in (case for case in cases() if fnmatch.fnmatch(case.name, pattern)):
        expr = next(expr for name, expr in EXPRESSIONS.items() if name in case.name)
        sets, split = input_sets(case.inputs), "bmk" in case.name
        choices: dict[str, Tables | None] = {"the table's choice": None}
        a, b = sets[0]
        table = tiles.half(describe(a.device))
        for row in table.split if split else table.whole:
            name = f"{dataclasses.astuple(row)[:5]}{' TMA' * row.descriptors}"
            choices[name] = Tables((), (row,)) if split else Tables((row,), ())
        rows = [
            (name, Replay(pinned(expr, a, b, tables), sets).microseconds())
            for name, tables in choices.items()
        ]
        print(tabulate(rows, headers=[case.name, "µs"], floatfmt=".1f"), end="\n\n")


if __name__ == "__main__":
    main()
