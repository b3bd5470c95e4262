"""The code for one tile of a `RoutedStep`: the generator's main loop, and the hole on its accumulators."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator

import torch

from fusion_backend.codegen import printer
from fusion_backend.codegen.block import SMALLEST_BLOCK, Block
from fusion_backend.codegen.plan import Planner
from fusion_backend.codegen.products.blocks import Matrices, lanes
from fusion_backend.codegen.products.loop import MainLoop, fitted, numbered
from fusion_backend.codegen.products.product import Sums
from fusion_backend.codegen.products.schedule import covering
from fusion_backend.codegen.products.tiles import Tiling
from fusion_backend.codegen.tile import Tile
from fusion_backend.ir import algebra, codes
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.experts.layer import ExpertLayer, Matmul
from fusion_backend.lowerings.experts.operands import (
    COUNT,
    SideBySide,
    for_tma,
    gathered_product,
    has_rows_of_codes,
)
from fusion_backend.lowerings.experts.step import SHARE, RoutedStep
from fusion_backend.lowerings.experts.tiles import WeightTile


class RoutedTile:
    """The kernel defines `expert`, `feature_tile`, the `count` of pairs, and each `member`'s `pair` and `place`.

    With `sorts`, the places run on from `begin`. A tile of one pair has no dot, and multiplies in float32.
    """

    def __init__(
        self, planner: Planner, layer: ExpertLayer, step: RoutedStep, tile: WeightTile, height: int, sorts: bool,
        invariant: bool,
    ) -> None:  # fmt: skip
        self.planner, self.layer, self.step, self.tile, self.height = planner, layer, step, tile, height
        self._sorts, self._invariant = sorts, invariant
        # `(of the pairs, of the weights)[:: self._turn]` is in the order of the dot's operands.
        self._turn = -1 if tile.across else 1
        width = max(tile.width // len(step.parts), 1 if height == 1 else SMALLEST_BLOCK)
        self.features = covering(width, step.feature.size)
        count = ix.ceildiv(step.feature.size, self.features)
        self.feature_tile = Axis("row_tile" if tile.across else "column_tile", count)
        self.start = self.feature_tile * self.features
        # Two parts are one wide product, whose accumulator is split, if one load can bring both.
        self._alternates = step.parts[0][2] == 2 * step.feature
        self._halves = self._both_halves()
        # Quantised halves are woven: their rows alternate in the block.
        self._is_woven = self._is_halved and height > 1 and has_rows_of_codes(planner, step.products[0][1])
        self._spread = 2 if self._alternates or self._halves or self._is_woven else 1
        self._kernel = Tile(planner, {})
        self._kernel.contracts = not invariant
        self.loop, *self._rest = (self._main_loop(*run) for run in self._runs())

    @property
    def _is_halved(self) -> bool:
        return len(self.step.parts) > len(self.step.products) and not self._alternates

    def _both_halves(self) -> Matrices | None:
        matmul, tile = self.step.products[0][1], self.tile
        if (
            not (self._is_halved and tile.descriptors)
            or tile.across
            or matmul.weight.dtype != self.layer.dtype
        ):
            return None
        weight, axes = self.layer.routes.at_pair(matmul.weight), (matmul.summed, matmul.column)
        found = for_tma(self.planner, weight, axes)
        return SideBySide(**vars(found)) if found and found.transposed else None

    def _runs(self) -> list[tuple[int, int]]:
        """The start and the length of each main loop's part of the sum.

        A decoded block has no padding, and short steps are slow. So what long steps leave gets a loop of its own.
        """
        matmul = self.step.products[0][1]
        length, depth = int(matmul.summed.size), self.tile.depth
        main, rest = length // depth * depth, length % depth
        if self.height == 1:  # Each of these is a single step.
            lengths = [main, *(1 << bit for bit in reversed(range(rest.bit_length())) if rest >> bit & 1)]
        elif matmul.decodes and self.layer.dtype.itemsize == 2 and main > depth:
            lengths = [main, rest]
        else:
            return [(0, length)]
        runs = [(sum(lengths[:at]), own) for at, own in enumerate(lengths) if own]

        def planes(first: int, length: int) -> int:
            summed = Axis("summed", length)
            weight = tm.substitute(matmul.weight, {matmul.summed: first + summed})
            return len(codes.packing(weight, summed).planes)

        return runs if all(planes(*run) == planes(0, length) for run in runs) else [(0, length)]

    def _main_loop(self, first: int, length: int) -> MainLoop:
        layer, routes, tile, step, turn = self.layer, self.layer.routes, self.tile, self.step, self._turn
        member, column = Axis("member", COUNT), Axis("weight_column", step.feature.size * self._spread)
        summed, products, views = Axis("summed", length), [], {}
        woven = ix.mod(column, 2) * step.feature.size + ix.floordiv(column, 2)
        dtype = torch.float32 if self.height == 1 else layer.dtype
        for number, (rows, matmul, at) in enumerate(step.parts[:: self._spread]):
            offset = ix.substitute(at, {step.feature: ix.ZERO})
            rows, whole = routes.at_pair(rows), routes.at_pair(matmul.weight)
            if self.height == 1 and whole.op == "cast" and algebra.is_skippable(whole):
                whole = whole.args[0]
            index = {matmul.summed: first + summed}
            index[matmul.column] = woven if self._is_woven else column + offset
            operands = [tm.substitute(rows, index), tm.substitute(whole, index)]
            left, right = operands[::turn]
            products.append(
                gathered_product(
                    left, right, (member, column)[::turn], summed, dtype=dtype, tf32=layer.tf32 and self.height > 1,
                    invariant=self._invariant, decodes=matmul.decodes, name=numbered("total", number),
                )
            )  # fmt: skip
            if tile.descriptors and not matmul.decodes and whole.dtype == layer.dtype:
                axes, origin = (matmul.summed, matmul.column)[::turn], (0, offset)[::turn]
                views[operands[1]] = self._halves or for_tma(self.planner, whole, axes, origin)
            if tile.descriptors and self._sorts and not matmul.decodes and rows.dtype == layer.dtype:
                axes, origin = (routes.place, matmul.summed)[::turn], (ix.size_symbol("begin"), 0)[::turn]
                views[operands[0]] = for_tma(self.planner, rows, axes, origin, rows.tensor in step.workspaces)
        sums, (down, across) = Sums(tuple(products)), (self.height, self.features * self._spread)[::turn]
        warps = tile.num_warps if self.features * len(step.parts) >= tile.width else min(tile.num_warps, 4)
        tiling = Tiling(down, across, min(tile.depth, length & -length), warps, tile.num_stages)
        if self.height > 1:
            tiling = fitted(
                dataclasses.replace(tiling, depth=tile.depth), sums, self.planner.device.shared_memory
            )
        loop = MainLoop(self.planner, sums, tiling, self._kernel)
        loop.lefts = {term: views.get(term) for term in sums.lefts}
        loop.rights = {term: views.get(term) for term in sums.rights}
        return loop

    def weight_rows(self) -> Iterator[tuple[Expr, int, Matmul]]:
        """Each run of a weight's columns that the tile takes: its first, its length, and its product."""
        spread = 2 if self._alternates else 1
        for _, matmul, at in self.step.parts[::spread]:
            yield ix.substitute(at, {self.step.feature: self.start}), self.features * spread, matmul

    @property
    def _piece_width(self) -> int:
        """How many features the hole takes at a time."""
        return (
            self.features if self.tile.across else min(self.features, self.tile.widest_hole or self.features)
        )

    @property
    def shares(self) -> Expr:
        """How many a pair has."""
        return self.feature_tile.size * (self.features // self._piece_width)

    def context(self) -> dict[str, object]:
        """What the templates take."""
        top, start = (ix.ZERO, self.start * self._spread)[:: self._turn]
        code = self.loop.code(top, start)
        rest = [dataclasses.replace(loop.code(top, start), accumulators={}) for loop in self._rest]
        member = code.panels[0].column if self.tile.across else self.loop.row
        totals, after = self._parted()
        after += self._in_pieces(member, totals, self.start, self.features)
        loads = [line for dot in code.dots for line in dot.loads]
        return {
            "height": self.height,
            "member": member,
            "members": code.indices[member],
            "gathers": any(re.search(r"\bpair\b", line) for line in loads + after),
            "before": [line for line in code.needs if line != code.indices[member]],
            "loops": [code, *rest],
            "after": after,
        }

    def _parted(self) -> tuple[list[str], list[str]]:
        """The variable of each part's sums, and the statements that leave them there."""
        totals, height, width = (
            [product.name for product in self.loop.sums.products],
            self.height,
            self.features,
        )
        if self._spread == 1:
            return totals, []
        if self._halves:
            return ["lower", "upper"], [
                f"lower, upper = total.reshape({height}, 2, {width}).permute(0, 2, 1).split()"
            ]
        in_twos = (
            f"({width}, 2, {height}).permute(0, 2, 1)" if self.tile.across else f"({height}, {width}, 2)"
        )
        return ["even", "odd"], [f"even, odd = total.reshape{in_twos}.split()"]

    def _in_pieces(
        self, member: Axis, totals: list[str], first: Expr, width: int, suffix: str = ""
    ) -> list[str]:
        """Statements that halve the sums until they are narrow enough, and run the hole on each piece."""
        if width == self._piece_width:
            return self._hole(member, totals, first, suffix)
        half = width // 2
        halving = f"reshape({self.height}, 2, {half}).permute(0, 2, 1).split()"
        lines = [f"{total}_left, {total}_right = {total}.{halving}" for total in totals]
        for side, start in ("_left", first), ("_right", first + half):
            lines += self._in_pieces(member, [total + side for total in totals], start, half, suffix + side)
        return lines

    def _hole(self, member: Axis, totals: list[str], first: Expr, suffix: str) -> list[str]:
        step, across, height, width = self.step, self.tile.across, self.height, self._piece_width
        feature, share = Axis(f"feature{suffix}", step.feature.size), ix.floordiv(first, width)
        blocks = dict([(member, height), (feature, width)][:: self._turn])
        block = Block(self.loop.tile, blocks, [feature] if step.feature.size % self.features else [])
        lines = [lanes(feature, first, width, down=across)]

        def here(term: Term) -> Term:
            return tm.substitute(self.layer.routes.at_pair(term), {step.feature: feature})

        for (_, matmul, column), total in zip(step.parts, totals, strict=True):
            block.tile.define(here(matmul.at(column)), total)
        values = [here(value) for value in step.stores.values()]
        values += [tm.reduce("sum", [feature], here(value)) for value in step.shares.values()]
        names = [numbered("result", number) + suffix for number in range(len(values))]
        lines.append(block.tile.assign(**dict(zip(names, values, strict=True))))
        stored = dict(zip(map(here, step.stores), names, strict=False))
        lines += self._in_twos(stored, member, feature, first) if not across else []
        lines += [block.store(element, name) for element, name in stored.items()]
        for element, name in zip(map(here, step.shares), names[len(step.stores) :], strict=True):
            at = tuple(ix.substitute(index, {SHARE: share}) for index in element.indices)
            lines.append(Block(block.tile, {member: height}).store(element.tensor[at], name))
        return lines

    def _in_twos(self, stored: dict[Term, str], member: Axis, feature: Axis, first: Expr) -> list[str]:
        """Statements that store neighbouring columns as one block. They are taken out of `stored`."""
        lines = []
        for even in [element for element in stored if element.indices[-1] == 2 * feature]:
            both = Axis(f"{feature}_in_twos", 2 * feature.size)
            odd, element = (even.tensor[(*even.indices[:-1], last)] for last in (2 * feature + 1, both))
            block = Block(self.loop.tile, {member: self.height, both: 2 * self._piece_width}, [both])
            a, b = (f"{stored.pop(own)}.to({printer.TRITON_TYPES[own.dtype]})" for own in (even, odd))
            lines.append(lanes(both, 2 * first, 2 * self._piece_width))
            lines.append(block.store(element, f"tl.interleave({a}, {b})"))
        return lines
