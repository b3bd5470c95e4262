"""Attention in two launches.

The first deals the cache's tiles out to `parts` programs in turn, so that any stretch of live tokens
spreads evenly. Each keeps an online softmax for all the queries that share its cache head. The second
merges the parts in a fixed order and finishes with the user's normalisation.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from fusion_backend.codegen.op import TemplateOp
from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.evaluate import on_tensors
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.attention import factoring, operands, split, tiles
from fusion_backend.lowerings.attention.segment import Segment, finite, mixed_of, peak_of, sum_of
from fusion_backend.lowerings.attention.skipping import Mask

FEW_PARTS = tiles.FEWEST_PARTS * tiles.WAVES  # the most that a batch gets when it needs several waves


@dataclass(frozen=True)
class Attention(TemplateOp, name="attention"):
    """Returns one tensor, whose element at `axes` is `result`: a term of the segments' peaks and sums.

    Of `axes`, `caches` choose a cache (a sequence, a head) and `channels` an element of its values. The
    others are rows: queries that share one read. Axes are named as the kernels' variables are.
    """

    tensors: tuple[Buffer, ...]
    axes: tuple[Axis, ...]
    caches: tuple[Axis, ...]
    channels: tuple[Axis, ...]
    segments: tuple[Segment, ...]
    result: Term
    parts: int | None = None  # by default, enough to fill the card
    batch_invariant: bool = False
    free_sizes: tuple[Expr, ...] = ()

    @property
    def inputs(self) -> Sequence[Buffer]:
        return self.tensors

    @property
    def outputs(self) -> Sequence[Buffer]:
        return [Buffer("out", tuple(axis.size for axis in self.axes), self.result.dtype)]

    @property
    def sizes(self) -> Sequence[Expr]:
        return self.free_sizes

    def reference(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        meanings = {at: term for segment in self.segments for at, term in segment.definitions().items()}
        [result] = tm.rewrite([self.result], meanings.get)
        return [on_tensors(self.inputs, tensors)(tm.cast(result, self.result.dtype), self.axes)]

    def plan(self, planner: Planner) -> None:
        # Rows that a mask tells apart go outermost, so that a scan of the mask can step over the others.
        masked = frozenset().union(*(Mask.of(s).scanned_axes(s) for s in self.segments))
        rows = sorted(
            (a for a in self.axes if a not in self.caches + self.channels), key=lambda a: a not in masked
        )
        row = Axis("row", ix.numel(axis.size for axis in rows))
        channel = Axis("channel", ix.numel(axis.size for axis in self.channels))
        flat = ix.flattened(rows, row) | ix.flattened(self.channels, channel)
        alike = ix.numel(axis.size for axis in rows if axis not in masked)
        result = tm.substitute(self.result, flat)
        results: dict[Term, Term] = {}
        blocks: dict[Axis, int] = {}
        for segment in self.segments:
            segment = segment.map(lambda term: tm.substitute(term, flat))
            segment = dataclasses.replace(segment, values=dataclasses.replace(segment.values, axis=channel))
            segment, result = factoring.factored(segment, result)
            regimes = list(self._regimes(segment, row, planner))
            count = sum(active * parts for _, active, parts, _ in regimes)
            part = Axis(f"{segment.name}part", planner.scalar(f"{segment.name}parts", count))
            blocks[part] = block_for(part.size if ix.is_static(count) else max(most for *_, most in regimes))
            partials = split.Partials.of(planner, segment, self.caches, row, part)
            for tile, active, _, _ in regimes:
                split.plan(planner, segment, partials, tile, active, alike, self.result.dtype)
            results |= _merged(segment, partials)
        [result] = tm.rewrite([result], results.get)
        out = tm.substitute(self.outputs[0][self.axes], flat)
        few = self._has_few_parts(planner) if max(blocks.values()) > FEW_PARTS else 0
        for active, own in ((few, dict.fromkeys(blocks, FEW_PARTS)), (1 - few, blocks)):
            if active != 0:
                self._plan_merge(planner, active, own, row, channel, {out: result})

    def _has_few_parts(self, planner: Planner) -> Expr:
        """1 for a symbolic batch so large that no segment has more than `FEW_PARTS`, else 0."""
        caches = ix.numel(axis.size for axis in self.caches)
        if self.parts or self.batch_invariant or ix.is_static(caches):
            return 0
        table = [*(row.on(planner.device) for row in tiles.STORED), *tiles.COMPUTED]
        most = max(tile.programs_per_multiprocessor for tile in table)
        return _exceeds(caches * (FEW_PARTS + 1), most * planner.device.multiprocessors)

    def _plan_merge(
        self,
        planner: Planner,
        active: Expr,
        blocks: dict[Axis, int],
        row: Axis,
        channel: Axis,
        stores: dict[Term, Term],
    ) -> None:
        merge = tiles.INVARIANT_MERGE if self.batch_invariant else tiles.MERGE.on(planner.device)
        parts = max(blocks.values())
        # With more threads than parts, Triton would give up its vector loads.
        warps = max(1, min(parts // 32, merge.most_warps))
        width = min(block_for(channel.size), max(1, warps * merge.elements_per_warp // parts))
        grid = [*self.caches, row, Axis("column", ix.ceildiv(channel.size, width))]
        tile = Tile(planner, blocks | {channel: width}, stores.values())
        programs = ix.numel(axis.size for axis in grid)
        # A kernel that started beside more than these might find its registers in pieces, and take two waves.
        few = 1 if warps > 2 else 2
        planner.launch(
            split.TEMPLATES / "attention_merge.py.jinja",
            [active * programs],
            num_warps=warps,
            varying=split.growing_sizes(self.segments),
            program=split.program_indices(grid),
            makes_room=ix.is_static(programs) and programs <= few * planner.device.multiprocessors,
            tile=tile,
            parts=list(blocks),
            width=width,
            columns=grid[-1].size,
            code=tile.store(stores),
        )

    def _tiles(self, segment: Segment, planner: Planner) -> Sequence[tiles.SplitTile]:
        stored = operands.are_stored(segment)
        if self.batch_invariant:  # Rows may be samples too, over a cache that they share.
            return [tiles.INVARIANT_STORED if stored else tiles.INVARIANT_COMPUTED]
        if not stored:
            return tiles.COMPUTED
        table = [row.on(planner.device) for row in tiles.STORED]
        return [tile for tile in table if not tile.integers or all(map(operands.are_integers, segment.keys))]

    def _regimes(
        self, segment: Segment, row: Axis, planner: Planner
    ) -> Iterator[tuple[tiles.SplitTile, Expr, Expr, int]]:
        """Each tile that some row count takes; 1 where it does, else 0; its parts; and a bound on those."""
        covered = ix.ZERO
        for tile in self._tiles(segment, planner):
            fits = 1 if tile.most_rows is None else _exceeds(tile.most_rows + 1, row.size)
            active, covered = fits - covered, fits
            if active == 0:
                continue
            tile = dataclasses.replace(tile, rows=1) if row.size == 1 else tile
            if tile.num_warps > 1 and planner.device.shared_memory < tiles.ROOMY:
                tile = dataclasses.replace(tile, elements=tile.elements // 2, num_stages=2)
            if self.parts or self.batch_invariant:
                parts = min(self.parts or tiles.INVARIANT_PARTS, tiles.PARTS_LIMIT)
                yield tile, active, parts, parts
                continue
            sizes = [*(axis.size for axis in self.caches), ix.ceildiv(row.size, tile.rows)]
            side_by_side = tile.programs_per_multiprocessor * planner.device.multiprocessors
            fewest = ix.numel(filter(ix.is_static, sizes))
            most = _mergeable(min(max(int(_filling(side_by_side, fewest)), FEW_PARTS), tiles.MOST_PARTS))
            steps = ix.ceildiv(segment.token.size, split.tokens_per_step(segment, tile))
            yield tile, active, ix.least(ix.least(_filling(side_by_side, ix.numel(sizes)), most), steps), most


def _exceeds(a: Expr, b: Expr) -> Expr:
    """1 if `a > b`, else 0."""
    return ix.least(1, ix.greatest(0, a - b))


def _filling(side_by_side: int, programs: Expr) -> Expr:
    """The parts that make `programs` per part fill whole waves of the card."""
    programs = ix.greatest(programs, 1)
    waves = 1 + (tiles.WAVES - 1) * _exceeds(tiles.FEWEST_PARTS * programs, side_by_side)
    return ix.greatest(1, ix.ceildiv(waves * side_by_side + 1, programs) - 1)


def _mergeable(parts: int) -> int:
    """`parts`, or the power of two just below it: the merge pads its parts to the next one."""
    power = 1 << parts.bit_length() - 1
    return power if parts - power <= parts // 8 else parts


def _merged(segment: Segment, partials: split.Partials) -> dict[Term, Term]:
    """The segment's stand-ins, from its parts."""
    peak = tm.reduce("peak", [partials.part], partials.peak)
    weight = tm.apply("exp", partials.peak - finite(peak))
    sums = {sum_of(segment.name, at): own for at, own in enumerate(partials.sums)}
    sums[mixed_of(segment.name)] = partials.mixed
    merged = {at: tm.reduce("sum", [partials.part], weight * own) for at, own in sums.items()}
    return merged | {peak_of(segment.name): peak}
