"""Products over groups of rows, as `torch._grouped_mm` runs a layer's experts. No sum is ever split.

Within a group each is an ordinary `Product`, whose rows are `begin + m` for the `count` values of `m`.
"""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, has_static_value

from fusion_backend import arguments
from fusion_backend.codegen import printer
from fusion_backend.codegen.op import TemplateOp
from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.codegen.products import tiles
from fusion_backend.codegen.products.kernels import Tiled
from fusion_backend.codegen.products.places import place
from fusion_backend.codegen.products.product import Product, Sums, allows_tf32
from fusion_backend.codegen.products.results import ProductOutput
from fusion_backend.codegen.products.schedule import Schedule, clamped
from fusion_backend.codegen.products.tiles import Tiling
from fusion_backend.codegen.tile import block_for
from fusion_backend.codegen.variants import at_least, first_fitting
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr

_IN_GROUP = Axis("m", ix.size_symbol("count"))


@dataclass(frozen=True)
class _OverGroups(TemplateOp, abc.ABC):
    """`x` is `[rows, depth]`, and group `g` has its rows from `ends[g - 1]` to `ends[g]`."""

    groups: int
    rows: Expr
    depth: Expr
    columns: Expr
    dtype: torch.dtype
    tf32: bool

    @property
    def x(self) -> Buffer:
        return Buffer("a", (self.rows, self.depth), self.dtype)

    @property
    def ends(self) -> Buffer:
        return Buffer("ends", (self.groups,), torch.int32)

    def as_batch_invariant(self) -> TemplateOp:
        return self

    def _product(self, left: Any, right: Any, axes: tuple[Axis, ...], summed: Axis) -> Product:
        return Product(left, right, axes, (summed,), self.dtype, tf32=self.tf32, invariant=True)

    def _end(self, planner: Planner, group: str, past_the_last: Expr) -> str:
        """The code for where a group ends, which lies among the rows whatever `ends` holds."""
        [stride], rows = planner.strides(self.ends), printer.expression(self.rows)
        pointer = f"ends + {group}" if stride == 1 else f"ends + ({group}) * {printer.expression(stride)}"
        mask = f"({group} >= 0) & ({group} < {self.groups})"
        load = f"tl.load({pointer}, mask={mask}, other={printer.expression(past_the_last)})"
        return f"tl.minimum(tl.maximum({load}, 0), {rows})"

    def _members(self, ends: Tensor, rows: int) -> Tensor:
        """Whether each row, along the second dimension, is in each group."""
        group = (torch.arange(rows, device=ends.device) >= ends[:, None]).sum(0)
        return (group == torch.arange(self.groups, device=ends.device)[:, None])[..., None]


@dataclass(frozen=True)
class GroupedProduct(_OverGroups, name="grouped_product"):
    """`out[m] = x[m] @ weight[g]` for each row `m` of group `g`. Rows past the last group are zero."""

    @property
    def inputs(self) -> Sequence[Buffer]:
        return self.x, Buffer("b", (self.groups, self.depth, self.columns), self.dtype), self.ends

    @property
    def outputs(self) -> Sequence[Buffer]:
        return [Buffer("out", (self.rows, self.columns), self.dtype)]

    def plan(self, planner: Planner) -> None:
        [out], weight = self.outputs, self.inputs[1]
        k, n, row = Axis("k", self.depth), Axis("n", self.columns), Axis("begin", self.rows) + _IN_GROUP
        product = self._product(self.x[row, k], weight[Axis("group", self.groups), k, n], (_IN_GROUP, n), k)
        is_in_a_group = tm.apply("lt", tm.index(Axis("run", self.groups + 1)), self.groups)
        result = tm.cast(tm.where(is_in_a_group, product.total, 0.0), self.dtype)
        table = tiles.GROUPED[self.dtype.itemsize].on(planner.device)
        fits = ((tiling, at_least(self.rows, tiling.least_rows * self.groups)) for tiling in table)
        for tiling, active in first_fitting(fits):
            tiling = clamped(tiling, product.sizes, planner.device)
            # At most one tile of each group is not full, and one of the rows past the last group.
            slots = ix.ceildiv(self.rows, tiling.rows) + ix.least(self.groups, self.rows)
            spanning = dataclasses.replace(product.sizes, rows=slots * tiling.rows)
            position = place(planner, product, out[row, n], tiling, 1, spanning)
            position = dataclasses.replace(
                position, lines=position.lines + self._tile_in_group(planner, tiling)
            )
            schedule, output = Schedule(tiling, active, None), ProductOutput(out[row, n], result)
            Tiled(planner, Sums((product,)), schedule, [output], position=position).launch()

    def _tile_in_group(self, planner: Planner, tiling: Tiling) -> list[str]:
        """Statements that take `row_tile`, which counts the tiles of all groups, to its group and its place there."""
        return [
            "# The rows come in runs: one for each group, and one more that is past the last group.",
            f"runs = tl.arange(0, {block_for(self.groups + 1)})",
            f"begins = tl.where(runs == 0, 0, {self._end(planner, 'runs - 1', self.rows)})",
            f"counts = tl.maximum({self._end(planner, 'runs', self.rows)} - begins, 0)",
            f"tiles = tl.cdiv(counts, {tiling.rows})",
            "is_earlier = tl.cumsum(tiles, 0) <= row_tile",
            "run = tl.sum(is_earlier.to(tl.int32))",
            f"if run > {self.groups}:",
            "    return",
            "row_tile -= tl.sum(tl.where(is_earlier, tiles, 0))",
            "begin, count = tl.sum(tl.where(runs == run, begins, 0)), tl.sum(tl.where(runs == run, counts, 0))",
            f"group = tl.minimum(run, {self.groups - 1})",
        ]

    def reference(self, *tensors: Tensor) -> Sequence[Tensor]:
        x, weight, ends = tensors
        return [torch.where(self._members(ends, len(x)), x @ weight, 0).sum(0)]

    def backward(
        self,
        tensors: Sequence[Tensor],
        outputs: Sequence[Tensor],
        grads: Sequence[Tensor],
        needed: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        (x, weight, ends), [grad] = tensors, grads
        of_weight = None
        if needed[1]:  # It gets the layout that the weight has.
            is_transposed = guard_or_false(weight.stride(1) == 1)
            of_weight = grouped_sums(grad, x, ends).mT if is_transposed else grouped_sums(x, grad, ends)
        return grouped_product(grad, weight.mT, ends) if needed[0] else None, of_weight, None


@dataclass(frozen=True)
class GroupedSums(_OverGroups, name="grouped_sums"):
    """`out[g] = x[rows of g].T @ y[rows of g]`."""

    @property
    def inputs(self) -> Sequence[Buffer]:
        return self.x, Buffer("b", (self.rows, self.columns), self.dtype), self.ends

    @property
    def outputs(self) -> Sequence[Buffer]:
        return [Buffer("out", (self.groups, self.depth, self.columns), self.dtype)]

    def plan(self, planner: Planner) -> None:
        [out], row = self.outputs, Axis("begin", self.rows) + _IN_GROUP
        _, k, n = axes = tuple(map(Axis, ("group", "i", "n"), out.shape))
        product = self._product(self.x[row, k], self.inputs[1][row, n], axes, _IN_GROUP)
        largest = tiles.GROUPED[self.dtype.itemsize].on(planner.device)[0]
        tiling = clamped(largest, product.sizes, planner.device)
        position = place(planner, product, out[axes], tiling, 1)
        group = "batch" if self.groups > 1 else "tl.cast(0, tl.int32)"
        lines = [
            f"begin = {self._end(planner, f'{group} - 1', 0)}",
            f"count = {self._end(planner, group, 0)} - begin",
        ]
        position = dataclasses.replace(position, lines=position.lines + lines)
        output = ProductOutput(out[axes], tm.cast(product.total, self.dtype))
        Tiled(planner, Sums((product,)), Schedule(tiling, 1, None), [output], position=position).launch()

    def reference(self, *tensors: Tensor) -> Sequence[Tensor]:
        x, y, ends = tensors
        members = self._members(ends, len(x))
        return [torch.where(members, x, 0).mT @ torch.where(members, y, 0)]

    def backward(
        self,
        tensors: Sequence[Tensor],
        outputs: Sequence[Tensor],
        grads: Sequence[Tensor],
        needed: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        (x, y, ends), [grad] = tensors, grads
        of_x = grouped_product(y, grad.mT, ends) if needed[0] else None
        return of_x, grouped_product(x, grad, ends) if needed[1] else None, None


def grouped_product(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    return _call(GroupedProduct, x, weight, ends)


def grouped_sums(x: Tensor, y: Tensor, ends: Tensor) -> Tensor:
    return _call(GroupedSums, x, y, ends)


def _call(kind: type[_OverGroups], x: Tensor, other: Tensor, ends: Tensor) -> Tensor:
    def size(name: str, own: Any) -> Expr:
        """A size of 1 is symbolic too: a term would drop its index, and with that the index's part in the product."""
        is_fixed = has_static_value(own) and own != 1
        return ix.numel([arguments.static(own)]) if is_fixed else ix.size_symbol(f"size_{name}")

    rows, depth, columns = map(size, "mkn", (*x.shape, other.shape[-1]))
    return kind(arguments.static(ends.shape[0]), rows, depth, columns, x.dtype, allows_tf32())(
        x, other, ends
    )[0]
