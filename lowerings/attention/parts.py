"""Plans attention for few queries, in two launches.

The first deals the cache's tiles out to `parts` programs in turn, so that any run of live tokens
spreads evenly. Each keeps an online softmax for all the queries that share its cache head. The second
merges the parts in a fixed order and finishes with the user's normalisation.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from fusion_backend.codegen.device import Device
from fusion_backend.codegen.grid import Grid
from fusion_backend.codegen.plan import Planner
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.codegen.variants import at_most, first_fitting
from fusion_backend.ir import index as ix
from fusion_backend.ir import pieces
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.attention import factoring, operands, split, tiles
from fusion_backend.lowerings.attention.segment import (
    MAX,
    CacheProduct,
    Segment,
    accumulator_of,
    finite,
    largest,
    product_at,
    sum_of,
)
from fusion_backend.lowerings.attention.skipping import Mask
from fusion_backend.lowerings.attention.term_op import TEMPLATES
from fusion_backend.lowerings.attention.walk import Columns, mask_bytes

if TYPE_CHECKING:
    from fusion_backend.lowerings.attention.op import Attention

FEW_PARTS = block_for(tiles.FEWEST_PARTS * tiles.WAVES)  # holds those of a batch that needs several waves


def plan(op: Attention, planner: Planner, active: Expr) -> None:
    """Launches the kernels where `active` is 1."""
    # Rows that a mask tells apart go outermost, so that a scan of the mask can step over the others.
    masked = frozenset().union(*(Mask.of(s).scanned_axes(s) for s in op.segments))
    rows = sorted((a for a in op.axes if a not in op.caches + op.channels), key=lambda a: a not in masked)
    row = Axis("row", ix.numel(axis.size for axis in rows))
    channel = Axis("channel", ix.numel(axis.size for axis in op.channels))
    place = ix.flattened(rows, row) | ix.flattened(op.channels, channel)

    def flat(term: Term) -> Term:
        return tm.substitute(term, place)

    alike = ix.numel(axis.size for axis in rows if axis not in masked)
    stores = {flat(element): flat(value) for element, value in op.results.items()}
    out, parts_of, blocks = next(iter(stores)), dict[str, split.Partials](), dict[Axis, int]()
    for segment in op.segments:
        span = op.span(segment) if op.skips_finite_masks(segment) else None
        segment = segment.map(flat)
        segment = dataclasses.replace(segment, values=dataclasses.replace(segment.values, axis=channel))
        segment, stores[out], zero_point = factoring.factored(_with_wide_keys_cut(segment), stores[out])
        segment = operands.with_latent_marked(segment)
        mask = Mask.of(segment)
        mask = dataclasses.replace(mask, first=flat(span.first), last=flat(span.last)) if span else mask
        variants = list(_variants(op, segment, row, planner))
        count = active * sum(chosen * parts for _, chosen, parts, _ in variants)
        part = Axis(f"{segment.name}part", planner.scalar(f"{segment.name}parts", count))
        blocks[part] = block_for(part.size if ix.is_static(count) else max(most for *_, most in variants))
        parts_of[segment.name] = partials = split.Partials.of(planner, segment, op.caches, row, part)
        for tile, chosen, _, _ in variants:
            split.plan(
                planner, segment, zero_point, mask, partials, tile, active * chosen, alike, op.result.dtype
            )
    stores = dict(
        zip(stores, tm.rewrite([*stores.values()], _merged(op.segments, parts_of).get), strict=True)
    )
    few = _has_few_parts(op, planner) if max(blocks.values()) > FEW_PARTS else 0
    for chosen, own in ((few, dict.fromkeys(blocks, FEW_PARTS)), (1 - few, blocks)):
        if chosen != 0:
            _plan_merge(op, planner, active * chosen, own, row, channel, stores)


def _with_wide_keys_cut(segment: Segment) -> Segment:
    """`segment` with a wide key as two products that need less padding: 576 elements as 512 and 64."""
    [whole, *others] = segment.keys
    if others or whole.axis.size <= operands.NARROW or len(columns := Columns.covering(whole.axis.size)) == 1:
        return segment

    def piece(name: str, own: Columns) -> CacheProduct:
        axis = Axis(name, own.axis.size)
        moved = whole.map(lambda term: pieces.decided(tm.substitute(term, {whole.axis: own.start + axis})))
        return dataclasses.replace(moved, axis=axis)

    [score] = tm.rewrite([segment.score], {product_at(0): product_at(0) + product_at(1)}.get)
    return dataclasses.replace(segment, keys=tuple(map(piece, ("depth", "depth1"), columns)), score=score)


def _has_few_parts(op: Attention, planner: Planner) -> Expr:
    """1 for a symbolic batch so large that no segment has more than `FEW_PARTS`, else 0."""
    caches = ix.numel(axis.size for axis in op.caches)
    if op.parts or op.batch_invariant or ix.is_static(caches):
        return 0
    rows = [*tiles.STORED, *tiles.PACKED.rows, *tiles.HALVES.rows, *tiles.COMPUTED.rows]
    most = max(row.on(planner.device).programs_per_multiprocessor for row in rows)
    return ix.exceeds(caches * (FEW_PARTS + 1), most * planner.device.multiprocessors)


def _plan_merge(
    op: Attention,
    planner: Planner,
    active: Expr,
    blocks: dict[Axis, int],
    row: Axis,
    channel: Axis,
    stores: dict[Term, Term],
) -> None:
    merge = tiles.INVARIANT_MERGE if op.batch_invariant else tiles.MERGE.on(planner.device)
    parts = max(blocks.values())
    # With more threads than parts, Triton would give up its vector loads.
    warps = max(1, min(parts // 32, merge.most_warps))
    width = min(block_for(channel.size), max(1, warps * merge.elements_per_warp // parts))
    grid = Grid.over([*op.caches, row, Axis("column", ix.ceildiv(channel.size, width))])
    tile = Tile(planner, blocks | {channel: width}, stores.values())
    # A kernel that started beside more than these might find its registers in pieces, and take two waves.
    few = 1 if warps > 2 else 2
    planner.launch(
        TEMPLATES / "attention_merge.py.jinja",
        grid.when(active),
        num_warps=warps,
        varying=split.growing_sizes(op.segments),
        next_waits=all(tile.next_waits for own in op.segments for tile in _tiles(op, own, planner)),
        makes_room=ix.is_static(grid.size) and grid.size <= few * planner.device.multiprocessors,
        tile=tile,
        parts=list(blocks),
        width=width,
        code=tile.store(stores),
    )


def _tiles(op: Attention, segment: Segment, planner: Planner) -> Sequence[tiles.SplitTile]:
    is_narrow, device = operands.fit_one_warp(segment), planner.device
    if op.batch_invariant:  # Rows may be samples too, over a cache that they share.
        return [tiles.INVARIANT_STORED if is_narrow else tiles.INVARIANT_COMPUTED]
    if not is_narrow:
        channels = operands.block(segment.values)
        if device.capability != 90:
            return tiles.COMPUTED.on(device)
        if operands.keys_that_are_values(segment) is not None and 256 <= channels <= 512:
            share = 2 if mask_bytes(op.segments, op.rows) else 1  # A mask's tiles need shared memory too.
            return [dataclasses.replace(t, elements=t.elements // share) for t in tiles.LATENT.on(device)]
        if op.is_quantised and channels > 256:
            return [tiles.COMPUTED.on(device)[0], *tiles.WIDE.on(device)]
        return tiles.COMPUTED.on(device)
    if not op.is_quantised:
        return _for_a_short_cache(op, segment, device) or tiles.HALVES.on(device)
    table = [row.on(device) for row in tiles.STORED]
    if all(operands.are_packed(keys, segment.token) for keys in segment.keys):
        return [*tiles.PACKED.on(device), *(tile for tile in table if not tile.integers)]
    is_short = all(map(operands.are_integers, segment.keys))
    return [tile for tile in table if is_short or not tile.integers]


def _for_a_short_cache(op: Attention, segment: Segment, device: Device) -> list[tiles.SplitTile]:
    """The tile, if there is one for these sizes."""
    caches, tokens, few = (
        ix.numel(axis.size for axis in op.caches),
        segment.token.size,
        tiles.SHORT_FEW.on(device),
    )
    if op.parts or device.capability != 90 or not all(map(ix.is_static, (caches, tokens, op.rows.size))):
        return []
    if tokens > tiles.SHORT_TOKENS or op.rows.size > few.rows:
        return []
    count = caches * ix.ceildiv(tokens, split.tokens_per_step(segment, few))
    if count <= tiles.FEW_TILES_PER_MULTIPROCESSOR * device.multiprocessors:
        return [few]
    is_narrow = operands.width(segment) <= tiles.NARROW_HEAD and caches <= tiles.MOST_NARROW_CACHES
    return [tiles.SHORT_NARROW.on(device)] if is_narrow else []


def _variants(
    op: Attention, segment: Segment, row: Axis, planner: Planner
) -> Iterator[tuple[tiles.SplitTile, Expr, Expr, int]]:
    """Each tile that some row count takes; 1 where it does, else 0; its parts; and a bound on those."""
    table = ((tile, at_most(row.size, tile.most_rows)) for tile in _tiles(op, segment, planner))
    for tile, active in first_fitting(table):
        tile = dataclasses.replace(tile, rows=1) if row.size == 1 else tile
        if tile.num_warps > 1 and planner.device.shared_memory < tiles.ROOMY:
            tile = dataclasses.replace(tile, elements=tile.elements // 2, num_stages=2)
        if op.parts or op.batch_invariant:
            parts = min(op.parts or tiles.INVARIANT_PARTS, tiles.PARTS_LIMIT)
            yield tile, active, parts, parts
            continue
        sizes = [*(axis.size for axis in op.caches), ix.ceildiv(row.size, tile.rows)]
        side_by_side = tile.programs_per_multiprocessor * planner.device.multiprocessors
        fewest = ix.numel(filter(ix.is_static, sizes))
        most = _mergeable(min(max(int(filling(side_by_side, fewest)), FEW_PARTS), tiles.MOST_PARTS))
        steps = ix.ceildiv(segment.token.size, split.tokens_per_step(segment, tile))
        yield tile, active, ix.least(ix.least(filling(side_by_side, ix.numel(sizes)), most), steps), most


def filling(side_by_side: int, programs: Expr) -> Expr:
    """The parts that make `programs` per part fill whole waves of the GPU."""
    programs = ix.greatest(programs, 1)
    waves = 1 + (tiles.WAVES - 1) * ix.exceeds(tiles.FEWEST_PARTS * programs, side_by_side)
    return ix.greatest(1, ix.ceildiv(waves * side_by_side + 1, programs) - 1)


def _mergeable(parts: int) -> int:
    """`parts`, or the power of two just below it: the merge pads its parts to the next one."""
    power = 1 << parts.bit_length() - 1
    return power if parts - power <= parts // 8 else parts


def _merged(segments: Sequence[Segment], parts_of: dict[str, split.Partials]) -> dict[Term, Term]:
    """The segments' placeholders, from their parts."""
    merged = {MAX: largest([tm.reduce("peak", [own.part], own.row_max) for own in parts_of.values()])}
    for segment in segments:
        name, own = segment.name, parts_of[segment.name]
        weight = tm.apply("exp", own.row_max - finite(merged[MAX]))
        sums = {sum_of(name, at): total for at, total in enumerate(own.sums)} | {
            accumulator_of(name): own.accumulator
        }
        merged |= {
            at: tm.reduce("sum", [own.part], segment.weight_in(at, weight) * total)
            for at, total in sums.items()
        }
    # PyTorch's maximum is NaN if a score is. The parts' maxima pass over a NaN, which their denominators keep.
    # Testing the merged denominator instead would make Triton move the accumulators through shared memory.
    for own in (parts_of[segment.name] for segment in segments if segment.has_denominator):
        is_nan = tm.cast(tm.apply("ne", own.sums[0], own.sums[0]), torch.int32)
        merged[MAX] = tm.where(
            tm.apply("gt", tm.reduce("amax", [own.part], is_nan), 0), math.nan, merged[MAX]
        )
    return merged
