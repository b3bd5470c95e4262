"""Plans the kernel that walks one part of a segment."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from fusion_backend.codegen.grid import Grid
from fusion_backend.codegen.plan import Planner
from fusion_backend.codegen.tile import Tile
from fusion_backend.ir import index as ix
from fusion_backend.ir import masks
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.attention import operands, tiles
from fusion_backend.lowerings.attention.operands import CACHED
from fusion_backend.lowerings.attention.segment import ONE, Segment, product_at
from fusion_backend.lowerings.attention.skipping import Mask, Scan
from fusion_backend.lowerings.attention.term_op import TEMPLATES


@dataclass(frozen=True)
class Partials:
    """Where a part leaves its results: the workspaces' elements at these axes."""

    caches: tuple[Axis, ...]
    row: Axis
    part: Axis
    row_max: Term
    sums: tuple[Term, ...]
    accumulator: Term

    @staticmethod
    def of(planner: Planner, segment: Segment, caches: tuple[Axis, ...], row: Axis, part: Axis) -> Partials:
        axes, channel, count = (*caches, row, part), segment.values.axis, len(segment.factors)
        shape, at = [axis.size for axis in axes], [ix.ZERO if axis.size == 1 else axis for axis in axes]
        totals = planner.workspace(f"{segment.name}totals", (*shape, 1 + count), torch.float32)
        accumulators = planner.workspace(f"{segment.name}accumulators", (*shape, channel.size), torch.float32)
        sums = tuple(totals[(*at, 1 + which)] for which in range(count))
        return Partials(caches, row, part, totals[(*at, 0)], sums, accumulators[(*at, channel)])


@dataclass(frozen=True)
class Keys:
    """One product of queries with keys. Its variables end in `suffix`."""

    suffix: str
    depth: Axis
    query: str  # statements
    height: int  # of the query's tile
    spread: bool  # whether the query must be broadcast to its tile
    scaled: bool  # whether the query must be scaled into float16's range
    operand: operands.CachedOperand


def tokens_per_step(segment: Segment, tile: tiles.SplitTile) -> int:
    return max(tiles.FEWEST_TOKENS, min(tile.elements // operands.width(segment), tiles.MOST_TOKENS))


def growing_sizes(segments: Sequence[Segment]) -> list[Expr]:
    """The sizes that a decode loop may change at each step."""
    sizes = [size for s in segments for size in (s.token.size, ix.size_symbol(f"{s.name}parts"))]
    return [symbol for size in sizes for symbol in size.free_symbols]


def plan(
    planner: Planner,
    segment: Segment,
    zero_point: Term | None,
    mask: Mask,
    partials: Partials,
    tile: tiles.SplitTile,
    active: Expr,
    alike_rows: Expr,
    result_dtype: torch.dtype,
) -> None:
    """Launches the kernel where `active` is 1. Runs of `alike_rows` rows share the scanned conditions."""
    row, channel = partials.row, segment.values.axis
    step = tokens_per_step(segment, tile)
    keys = tuple(operands.in_stored_order(operands.in_words(product, planner)) for product in segment.keys)
    segment = replace(segment, keys=keys, values=operands.in_words(segment.values, planner))
    holes = {"score": mask.score, "value_scale": segment.values.left}
    holes |= {f"factor{which}": factor for which, factor in enumerate(segment.factors)}
    holes |= {"live": masks.all_of(mask.conditions)} if mask.conditions else {}
    holes |= {"zero_point": zero_point} if zero_point else {}
    token = _token_axis(segment, holes.values())
    holes = {name: tm.substitute(t, {segment.token: token}) for name, t in holes.items() if t is not ONE}
    scores = Tile(planner, {row: tile.rows, token: step})
    in_cache = functools.partial(tm.substitute, mapping={segment.token: CACHED})
    out = scores.sibling({row: tile.rows, channel: operands.block(segment.values)})
    limits = {name: limit for name, limit in (("first", mask.first), ("last", mask.last)) if limit}
    by_row = [name for name, limit in limits.items() if row in limit.free]
    shared = operands.keys_that_are_values(segment)
    products = [_keys(segment, at, mask, row, tile, step, scores, at == shared) for at in range(len(keys))]
    held_in = None if shared is None else f"k{products[shared].suffix}"
    values = operands.values(segment.values.map(in_cache), scores, step, tile.rows, result_dtype, held_in)
    block = Axis("block", ix.ceildiv(row.size, tile.rows))
    grid = Grid.over([*partials.caches[:-1], partials.part, *partials.caches[-1:], block])
    stages = tile.num_stages + tiles.GATHER_STAGES * operands.is_gathered(segment)
    planner.launch(
        TEMPLATES / "attention_split.py.jinja",
        grid.when(active),
        num_warps=tile.num_warps,
        num_stages=stages,
        stages=stages,
        varying=growing_sizes([segment]),
        name=f"attention_{segment.name}split",
        torch=torch,
        part=partials.part,
        rows=row.size,
        block_rows=tile.rows,
        blocks=block.size,
        step=step,
        tokens=segment.token.size,
        limits=scores.sibling({row: tile.rows}).assign(
            **{"row_" * (n in by_row) + n: t for n, t in limits.items()}
        ),
        by_row=by_row,
        keys=products,
        keys_first=tile.keys_first,
        merge_waits=tile.merge_waits,
        ballast=tile.ballast and partials.accumulator.tensor.name,
        log2_e=math.log2(math.e),
        values=values,
        drops_nan=segment.drops_nan,
        in_place=tile.in_place,
        shares_scores=tile.shares_scores,
        watched=_watched([own.operand for own in products], values),
        holes=scores.assign(**holes),
        has={*holes, *limits},
        sums=range(len(segment.factors)),
        scan=Scan.of(segment, mask, row, scores, step),
        alike_rows=alike_rows,
        stores=[
            out.write(partials.row_max, "row_max"),
            *(out.write(own, f"sum{i}") for i, own in enumerate(partials.sums)),
            out.write(partials.accumulator, "accumulator"),
        ],
    )


def _token_axis(segment: Segment, holes: Iterable[Term]) -> Axis:
    """The tokens along a tile of scores. The template drops whatever the holes give past `last`.

    So their loads go on to the cache's end, and need no mask for each element, which would keep 16-bit scales out of
    Triton's pipeline. Only where a value is used as an index do they stop at `last`.
    """
    return Axis("token", CACHED.size if any(read.args for read in tm.reads(*holes)) else segment.token.size)


def _watched(keys: Sequence[operands.CachedOperand], values: operands.CachedOperand) -> list[str]:
    """The variables that call for a second pass if they are not finite. Most kernels have none."""
    names = ["overflow"] * any(own.cuts or own.needs_mending for own in keys)
    if values.cuts or values.needs_mending or values.repeats_last:
        names += [f"accumulator{plane}" for plane in values.planes]
    return names


def _keys(
    segment: Segment, which: int, mask: Mask, row: Axis, tile: tiles.SplitTile, step: int, scores: Tile,
    are_values: bool,
) -> Keys:  # fmt: skip
    """Also tells `scores` where this product is, and the sums over its query alone."""
    product = segment.keys[which].map(functools.partial(tm.substitute, mapping={segment.token: CACHED}))
    suffix, depth = str(which) * (len(segment.keys) > 1), {product.axis: operands.block(product)}
    totals = [term for term in tm.walk([mask.score]) if term.op == "sum" and term.detail == (product.axis,)]
    named = {f"q{suffix}_total": term for term in totals}
    for name, term in (named | {f"product{suffix}": product_at(which)}).items():
        scores.define(term, name)
    integers = tile.integers and operands.are_integers(product) and not totals
    operand = operands.keys(product, scores, step, f"k{suffix}", integers, are_values)
    own, height = (Axis("own_row", row.size), tile.rows * operand.pieces) if integers else (row, tile.rows)
    named[f"q{suffix}"] = query = tm.substitute(operands.padded(product.left, product), {row: own})
    source = scores.sibling({own: height} | depth)
    source.ragged |= {own} if integers else set()
    return Keys(
        suffix,
        product.axis,
        source.assign(**named),
        height,
        height > 1 and not query.free >= {own, product.axis},
        operand.dtype == torch.float16 and (product.left.op, product.left.dtype) != ("read", torch.float16),
        operand,
    )
