"""A projection's kernel. Each branch has programs of its own, which run the generator's main loop on a few runs."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from fusion_backend.codegen.block import SMALLEST_BLOCK, Block
from fusion_backend.codegen.grid import Grid
from fusion_backend.codegen.plan import Planner
from fusion_backend.codegen.products.loop import LoopCode, MainLoop, fitted
from fusion_backend.codegen.products.norms import Norms
from fusion_backend.codegen.products.product import Product, Sums
from fusion_backend.codegen.products.results import ProductOutput, ResultCode
from fusion_backend.codegen.products.tiles import Tiling
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.codegen.variants import at_most, first_fitting
from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.projection import tiles
from fusion_backend.lowerings.projection.group import Branch, SharedInput, WeightRows
from fusion_backend.lowerings.projection.launches import in_launches
from fusion_backend.lowerings.projection.prefetch import prefetched
from fusion_backend.lowerings.projection.tiles import ProjectionTile


def plan(planner: Planner, group: SharedInput, most_tokens: int) -> None:
    tokens = group.token.size
    if ix.is_static(tokens):
        counts = [int(tokens)]
    else:
        counts = [count for count in tiles.TOKENS[1:-1] if count < most_tokens] + [max(most_tokens, 2)]
    limits = [*counts[:-1], None]
    for part in in_launches(group, counts[-1], planner.workspace):
        variants = ((n, at_most(tokens, limit)) for n, limit in zip(counts, limits, strict=True))
        for count, active in first_fitting(variants) if part.products else [(1, 1)]:
            _launch(planner, part, tiles.choose(part, count, planner.device), active)


@dataclass(frozen=True)
class _BranchCode:
    """For the template."""

    condition: str  # under which a program is this branch's
    prefetches: list[str]
    weights: list[str]  # loads them, if one step takes them whole
    before: list[str]
    loops: list[LoopCode]
    after: list[str]


def _launch(planner: Planner, group: SharedInput, tile: ProjectionTile, active: Expr) -> None:
    count, token_tiles = tiles.programs(group, tile), ix.ceildiv(group.token.size, tile.tokens)
    first_token = ix.ZERO if token_tiles == 1 else ix.size_symbol("token_tile") * tile.tokens
    kernel, first, branches = Tile(planner, {}), 0, []
    stages = tile.num_stages
    for branch in group.branches:
        writer = _BranchWriter(kernel, group, branch, tile, first, first_token)
        end = first + writer.programs
        bounds = [f"program >= {first}"] * (first > 0) + [f"program < {end}"] * (end < count)
        branches.append(writer.code(" and ".join(bounds)))
        first, stages = end, min(stages, writer.stages)
    name, summary = _described(group)
    planner.launch(
        Path(__file__).with_name("projection.py.jinja"),
        Grid(program=count, token_tile=token_tiles).when(active),
        num_warps=tile.num_warps,
        num_stages=stages,
        name=name,
        summary=summary,
        branches=branches,
        starts_early=group.starts_early,
    )


def _described(group: SharedInput) -> tuple[str, str]:
    """A kernel's name, and its first comment."""
    if weights := dict.fromkeys(read.tensor.name for own in group.products for read in tm.reads(own.weight)):
        return "projection", f"The products of one input with {', '.join(weights)}, and the code around them."
    if group.branches[0].is_norm:
        return "projection_norm", "The norm before a projection."
    return "projection_finish", "The code after a projection that needs many of its sums at once."


def _unrounded(weight: Term) -> Term:
    """The loop converts it to the dtype that it multiplies in."""
    return weight.args[0] if weight.op == "cast" and algebra.is_skippable(weight) else weight


class _BranchWriter:
    """The code for the programs from `first` on. A weight is a loop's left operand, and the tokens are its columns."""

    def __init__(
        self, kernel: Tile, group: SharedInput, branch: Branch, tile: ProjectionTile, first: int, first_token: Expr
    ) -> None:  # fmt: skip
        self._kernel, self._group, self._branch, self._tile = kernel, group, branch, tile
        self._runs = tiles.runs_per_program(group, branch, tile)
        self.programs = -(-int(branch.run.size) // self._runs)
        self._first_run = ix.ZERO if self.programs == 1 else (ix.size_symbol("program") - first) * self._runs
        self._first_token = first_token
        alike: dict[object, list[WeightRows]] = {}
        for own in branch.products:
            alike.setdefault((own.total.shape, own.dtype, own.is_quantised), []).append(own)
        self._loops = [(products, self._loop(products)) for products in alike.values()]
        self.stages = min((loop.tiling.num_stages for _, loop in self._loops), default=tile.num_stages)

    def code(self, condition: str) -> _BranchCode:
        branch, token, tokens = self._branch, self._group.token, self._tile.tokens
        norms = Norms(self._kernel, self._tile.num_warps, invariant=False)
        ahead = self._group.gains if len(self._loops) == 1 else None
        loops = [
            loop.code(self._first_row(own[0]), self._first_token, norms=norms, ahead=ahead)
            for own, loop in self._loops
        ]
        blocks = {branch.run: self._runs, token: tokens}
        starts = {branch.run: self._first_run, token: self._first_token}
        results = branch.results
        if branch.is_norm:
            block = Block(self._kernel, blocks)
            results = tuple((at, norms.taken(value, block, [branch.run])) for at, value in results)
        totals = {own.total: own for own in branch.products}
        hole = ResultCode(self._kernel, blocks, starts, [ProductOutput(*pair) for pair in results], totals)
        before = [*map(hole.lanes, blocks), *hole.tile.inner_lanes()]
        before += norms.define_in(hole.tile) if branch.is_norm else hole.early_loads()
        after = [
            line for read in hole.total_reads for line in self._laid_out(hole, read, totals[read.tensor])
        ]
        weights = [*loops[0].needs, *loops[0].held] if loops and loops[0].held else []
        prefetches = [] if weights and self._group.starts_early else [*self._prefetches()]
        return _BranchCode(condition, prefetches, weights, before, loops, after + hole.stores())

    def _height(self, product: WeightRows) -> int:
        """The rows of a weight that a program multiplies, with their padding."""
        rows = block_for(product.width) * (1 if product.is_shared else self._runs)
        return rows if self._tile.tokens == 1 else max(rows, SMALLEST_BLOCK)

    def _first_row(self, product: WeightRows) -> Expr:
        return ix.ZERO if product.is_shared else self._first_run * block_for(product.width)

    def _row(self, product: WeightRows) -> tuple[Axis, dict[Axis, Expr]]:
        """An axis over all those rows, and the run and the place at it. Padding repeats the start of its run."""
        runs, block = product.total.shape[1], block_for(product.width)
        row = Axis("n", max(runs * block, SMALLEST_BLOCK) if product.is_shared else runs * block)
        run, place = ix.floordiv(row, block), ix.mod(ix.mod(row, block), product.width)
        return row, {self._branch.run: ix.ZERO if product.is_shared else run, product.place: place}

    def _loop(self, products: Sequence[WeightRows]) -> MainLoop:
        group, tile, first = self._group, self._tile, products[0]
        row, at = self._row(first)
        token, is_alone = group.token, tile.tokens == 1
        template = Product(
            group.operand, group.operand, (row, token), (group.k,), torch.float32 if is_alone else first.dtype,
            tf32=group.tf32 and not is_alone, decodes=first.is_quantised, sides=((row,), (token,)),
        )  # fmt: skip
        lefts = {own.total.name: tm.substitute(_unrounded(own.weight), at) for own in products}
        sums = Sums(
            tuple(dataclasses.replace(template, left=left, name=name) for name, left in lefts.items())
        )
        tiling = Tiling(self._height(first), tile.tokens, tile.depth, tile.num_warps, tile.num_stages)
        if is_alone:
            tiling = dataclasses.replace(tiling, depth=tiles.step(group, tile))
        else:
            tiling = fitted(tiling, sums, self._kernel.planner.device.shared_memory)
        return MainLoop(self._kernel.planner, sums, tiling, self._kernel)

    def _prefetches(self) -> Iterator[str]:
        group, most = self._group, self._tile.prefetched
        lengths = {
            own: group.bytes_in_a_row(own) for own in self._branch.products if most and not own.is_shared
        }
        total = sum(self._height(own) * sum(reads.values()) for own, reads in lengths.items())
        for product, reads in lengths.items():
            (row, at), first = self._row(product), self._first_row(product)
            for read, length in reads.items():
                rows, share = {row: self._height(product)}, min(most / total, 1)
                yield from prefetched(
                    self._kernel, tm.substitute(read, at), rows, first, group.k, length, share
                )

    def _laid_out(self, hole: ResultCode, read: Term, product: WeightRows) -> list[str]:
        """Statements that bring an accumulator to the hole's dimensions, as `read` indexes it."""
        name, run, token, tokens = product.total.name, self._branch.run, self._group.token, self._tile.tokens
        outer, runs = ([token], 1) if product.is_shared else ([run, token], self._runs)
        block = self._height(product) // runs
        if block == 1:
            shape = hole.tile.shape(outer)
            hole.tile.define(read, name + f".reshape({shape})" * (len(shape) > 2))
            return []
        code = f"{name}.reshape({runs}, {block}, {tokens}).permute(1, 0, 2)"
        return hole.along_small_index(read, code, read.indices[2], (block, runs, tokens), outer)
