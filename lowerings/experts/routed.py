"""The kernel that multiplies each pair's row with its expert's weights, and runs a hole on the sums."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fusion_backend.codegen import printer
from fusion_backend.codegen.block import SMALLEST_BLOCK, Block
from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.codegen.products.blocks import lanes
from fusion_backend.codegen.products.loop import MainLoop, fitted, numbered
from fusion_backend.codegen.products.product import Sums
from fusion_backend.codegen.products.schedule import covering
from fusion_backend.codegen.products.tiles import BAND, Tiling
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.experts import sorting, tiles
from fusion_backend.lowerings.experts.layer import ExpertLayer, Matmul
from fusion_backend.lowerings.experts.operands import COUNT, GatheredProduct, for_tma
from fusion_backend.lowerings.experts.tiles import Regime

TEMPLATES = Path(__file__).parent
SHARE = ix.size_symbol("share")  # stands for a panel's number among all those of a pair
_CACHE_LINE = 128  # bytes


@dataclass(frozen=True)
class RoutedStep:
    """Products over each pair, and what is stored for each `feature`. Terms may also use `Routes.place`."""

    name: str
    formula: str
    products: tuple[tuple[Term, Matmul], ...]  # each with the pairs' operand
    feature: Axis
    stores: Mapping[Term, Term]  # the value of each element
    shares: Mapping[Term, Term] = field(default_factory=dict)  # the same, summed over the features of a panel
    workspaces: tuple[Buffer, ...] = ()  # those that the operands read, if an earlier step has written them


class RoutedKernel:
    def __init__(
        self, planner: Planner, layer: ExpertLayer, step: RoutedStep, regime: Regime, invariant: bool = False
    ) -> None:
        self.planner, self.layer, self.routes, self.step = planner, layer, layer.routes, step
        self.regime, self.invariant = regime, invariant
        first = step.products[0][1]
        self.tile = tiles.for_weights(planner.device, step.name, regime, layer.dtype.itemsize, first.decodes)
        values = [*step.stores.values(), *step.shares.values()]
        self._parts = [
            (rows, matmul, column)
            for rows, matmul in step.products
            for column in matmul.parts(step.feature, *values) or ()
        ]
        # Neighbouring columns are one product, whose accumulator is split. Any other part has its own.
        self._spread = 2 if self._parts[0][2] == 2 * step.feature else 1
        width = max(self.tile.width // len(self._parts), SMALLEST_BLOCK)
        self.features = min(width, covering(block_for(width), step.feature.size))  # of a tile
        self.feature_tiles = ix.ceildiv(step.feature.size, self.features)
        self._loop = self._main_loop()

    @property
    def panels(self) -> Expr:
        """How many shares a pair has."""
        return self.feature_tiles * len(self._loop.tiling.panels)

    def _main_loop(self) -> MainLoop:
        layer, routes, tile, feature = self.layer, self.routes, self.tile, self.step.feature
        member, column = Axis("member", COUNT), Axis("weight_column", feature.size * self._spread)
        summed = Axis("summed", self.step.products[0][1].summed.size)
        turn = -1 if tile.across else 1  # The first of two is the dot's left operand, or its rows.
        products, views = [], {}
        for number, (rows, matmul, at) in enumerate(self._parts[:: self._spread]):
            offset = ix.substitute(at, {feature: ix.ZERO})
            rows = tm.substitute(routes.at_pair(rows), {matmul.summed: summed})
            whole = tm.substitute(routes.at_pair(matmul.weight), {matmul.summed: summed})
            weight = tm.substitute(whole, {matmul.column: column + offset})
            left, right = (rows, weight)[::turn]
            products.append(
                GatheredProduct(
                    left, right, (member, column)[::turn], (summed,), layer.dtype, tf32=layer.tf32,
                    invariant=self.invariant, decodes=matmul.decodes, name=numbered("total", number),
                )
            )  # fmt: skip
            if tile.descriptors and weight.dtype == layer.dtype:
                views[weight] = for_tma(
                    self.planner, whole, *(summed, matmul.column)[::turn], (0, offset)[::turn]
                )
            if tile.descriptors and self.regime.sorts and rows.dtype == layer.dtype:
                origin, is_own = (ix.size_symbol("begin"), 0)[::turn], rows.tensor in self.step.workspaces
                views[rows] = for_tma(self.planner, rows, *(routes.place, summed)[::turn], origin, is_own)
        sums, block = Sums(tuple(products)), (self.regime.height, self.features * self._spread)[::turn]
        warps = tile.num_warps if self.features * len(self._parts) >= tile.width else min(tile.num_warps, 4)
        tiling = Tiling(*block, tile.depth, warps, tile.num_stages)
        kernel = Tile(self.planner, {})
        kernel.contracts = not self.invariant
        loop = MainLoop(self.planner, sums, fitted(tiling, sums, self.planner.device.shared_memory), kernel)
        loop.lefts, loop.rights = (
            {term: views.get(term) for term in side} for side in (sums.lefts, sums.rights)
        )
        return loop

    def launch(self, active: Expr, follows: bool = False) -> None:
        """If it `follows` another step, the routes are complete before that one lets it start."""
        loop, across, routes = self._loop, self.tile.across, self.routes
        feature_tile = Axis("row_tile" if across else "column_tile", self.feature_tiles)
        start = feature_tile * self.features
        code = loop.code(*((start * self._spread, ix.ZERO) if across else (ix.ZERO, start * self._spread)))
        member = code.panels[0].column if across else loop.row
        after = []
        for number, panel in enumerate(code.panels):
            first = start if across else ix.simplify(panel.start / self._spread)
            width = self.features if across else panel.width // self._spread
            after += self._epilogue(
                member, panel.suffix, first, width, feature_tile * len(code.panels) + number
            )
        context: dict[str, Any] = {
            "name": f"experts_{self.step.name}",
            "formula": self.step.formula,
            "feature_tile": feature_tile,
            "height": self.regime.height,
            "member": member,
            "members": code.indices[member],
            "before": [line for line in code.needs if line != code.indices[member]],
            "code": code,
            "after": after,
        }
        if self.regime.sorts:
            used = " ".join([*after, *(line for dot in code.dots for line in dot.loads)])
            programs = self.tile.resident * self.planner.device.multiprocessors
            count = sorting.most_tiles(routes, self.regime.height) * self.feature_tiles
            grid, template = ix.least(count, programs) if programs else count, "experts_sorted"
            context |= {"band": BAND, "programs": programs, "gathers": bool(re.search(r"\bpair\b", used))}
        else:
            grid, template = (
                ix.least(routes.pairs, routes.expert.size) * self.feature_tiles,
                "experts_unsorted",
            )
            context |= self._unsorted(start) | {"follows": follows, "across": across}
        self.planner.launch(
            TEMPLATES / f"{template}.py.jinja", [active * grid], num_warps=loop.tiling.num_warps,
            num_stages=loop.tiling.num_stages, descriptors=loop.descriptors, **context,
        )  # fmt: skip

    def _unsorted(self, start: Expr) -> dict[str, Any]:
        routes, pairs = self.routes, self.routes.pairs
        most = tiles.MOST_UNSORTED
        if ix.is_static(pairs):
            most = pairs
        elif self.regime.most_tokens:
            most = min(most, self.regime.most_tokens * routes.choice.size)
        tile = self._loop.tile.sibling({Axis("candidate", pairs): block_for(most)})
        by_pair = f"{printer.expression(pairs)} < {routes.expert.size}"
        return {
            "pairs": pairs,
            "candidates": block_for(most),
            "chosen": tile.assign(chosen=routes.at_pair(routes.expert_or(-1), "candidate")),
            "by_pair": bool(pairs < routes.expert.size) if ix.is_static(pairs) else by_pair,
            "prefetch": self._prefetch(start) if self.tile.prefetches else [],
        }

    def _prefetch(self, start: Expr) -> list[str]:
        """Statements that ask L2 for each line of the tile's weights, if their rows are contiguous."""
        [(_, matmul), *others], planner = self.step.products, self.planner
        weight = self.routes.at_pair(matmul.weight)
        if others or weight.op != "read" or weight.args:
            return []
        if dict(zip(weight.indices, planner.strides(weight.tensor), strict=True)).get(matmul.summed) != 1:
            return []
        line = _CACHE_LINE // weight.dtype.itemsize
        column, element = Axis("ahead", matmul.column.size), Axis("line", matmul.summed.size)
        wanted = self._loop.tile.pointer(
            tm.substitute(weight, {matmul.column: column, matmul.summed: element})
        )
        lines = block_for(ix.ceildiv(element.size, line))
        first = printer.expression(start)
        return [
            f"ahead = tl.minimum({first} + tl.arange(0, {block_for(self.features)})[:, None], {column.size - 1})",
            f"line = tl.minimum(tl.arange(0, {lines})[None, :] * {line}, {element.size - 1})",
            f"wanted = {wanted}",
            'tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [wanted], tl.int32, is_pure=False, pack=1)',
        ]

    def _epilogue(self, member: Axis, suffix: str, first: Expr, width: int, share: Expr) -> list[str]:
        """Statements that take one panel's accumulators through the hole to the stores."""
        step, across, height = self.step, self.tile.across, self.regime.height
        feature = Axis(f"feature{suffix}", step.feature.size)
        blocks = {feature: width, member: height} if across else {member: height, feature: width}
        block = Block(self._loop.tile, blocks, [feature] if step.feature.size % self.features else [])
        lines = [lanes(feature, first, width, down=across)]
        totals = [product.name + suffix for product in self._loop.sums.products]
        if self._spread == 2:
            joined, totals = totals[0], [f"even{suffix}", f"odd{suffix}"]
            in_twos = f"({width}, 2, {height}).permute(0, 2, 1)" if across else f"({height}, {width}, 2)"
            lines.append(f"{', '.join(totals)} = {joined}.reshape{in_twos}.split()")

        def here(term: Term) -> Term:
            return tm.substitute(self.routes.at_pair(term), {step.feature: feature})

        for (_, matmul, column), total in zip(self._parts, totals, strict=True):
            block.tile.define(here(matmul.at(column)), total)
        values = [here(value) for value in step.stores.values()]
        values += [tm.reduce("sum", [feature], here(value)) for value in step.shares.values()]
        names = [numbered("result", number) + suffix for number in range(len(values))]
        lines.append(block.tile.assign(**dict(zip(names, values, strict=True))))
        stored = dict(zip(map(here, step.stores), names, strict=False))
        lines += self._in_twos(stored, member, feature, first, width) if not across else []
        lines += [block.store(element, name) for element, name in stored.items()]
        for element, name in zip(step.shares, names[len(step.stores) :], strict=True):
            element = here(element)
            at = [ix.substitute(index, {SHARE: share}) for index in element.indices]
            lines.append(Block(block.tile, {member: height}).store(element.tensor[tuple(at)], name))
        return lines

    def _in_twos(
        self, stored: dict[Term, str], member: Axis, feature: Axis, first: Expr, width: int
    ) -> list[str]:
        """Statements that store neighbouring columns as one block. They are taken out of `stored`."""
        lines = []
        for even in [element for element in stored if element.indices[-1] == 2 * feature]:
            both = Axis(f"{feature}_in_twos", 2 * feature.size)
            odd, element = (even.tensor[(*even.indices[:-1], last)] for last in (2 * feature + 1, both))
            block = Block(self._loop.tile, {member: self.regime.height, both: 2 * width}, [both])
            a, b = (f"{stored.pop(own)}.to({printer.TRITON_TYPES[own.dtype]})" for own in (even, odd))
            lines += [lanes(both, 2 * first, 2 * width), block.store(element, f"tl.interleave({a}, {b})")]
        return lines
