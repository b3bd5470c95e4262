"""Plans the forward kernel for many queries, and for any number under batch invariance.

Under batch invariance the keys are cut into splits of a fixed size, counted from each query's first live key.
Each split is an online softmax of its own, and the splits are merged first to last. A prefill does both in one
program; a decode step gives each split a program and merges in a second kernel. Masked keys change no bit, so
neither does padding, packing or a cache's capacity.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from fusion_backend.codegen.grid import Grid
from fusion_backend.codegen.plan import Planner
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.attention import normalisation, operands, tiles
from fusion_backend.lowerings.attention.masking import Masks
from fusion_backend.lowerings.attention.segment import (
    MAX,
    Segment,
    accumulator_of,
    max_with_nan,
    placeholder,
    sum_of,
)
from fusion_backend.lowerings.attention.term_op import TEMPLATES
from fusion_backend.lowerings.attention.walk import Columns, Matrix, Program, StoredValue, Walk, mask_bytes

if TYPE_CHECKING:
    from fusion_backend.lowerings.attention.op import Attention

_LARGEST_CAP = 1024


@dataclass(frozen=True)
class Scale:
    """A positive constant that all scores end with. The exponent takes it, which saves a multiplication each."""

    value: float = 1.0
    only_in_bands: bool = False  # A mask with holes is added to the whole score, scale included.
    # The scores are a soft cap's `tanh`, so one fma can shift and scale them. That rounds the shift, and
    # the weights of unbounded scores could overflow.
    is_cap: bool = False


def plan(op: Attention, planner: Planner, active: Expr) -> None:
    """Launches the kernels where `active` is 1."""
    tile, width = _tile(op, planner), ix.numel(axis.size for axis in op.channels)
    program = Program(planner, "row", op.rows.axes, tile, op.pieces)
    strip = Axis("strip", ix.ceildiv(width, tile.channels) if width > tile.channels + 64 else 1)
    in_strips = [Columns(0, Axis("channel", width), tile.channels)]
    columns = program.columns(op.channels) if strip.size == 1 else in_strips
    scale, found = _without_common_scale(op)
    walks = [_walk(op, program, *pair, columns) for pair in zip(op.segments, found, strict=True)]
    context = {
        "walks": walks,
        "cuts": any(torch.float32 in operands.tiled_dtypes(segment) for segment in op.segments),
        "accumulators": _accumulators(columns),
        "scale": scale,
        "drops_nan": any(segment.drops_nan for segment in op.segments),
        "log2_e": math.log2(math.e),
        "split": op.batch_invariant and tiles.INVARIANT_SPLIT // tile.step,
        "strip": strip.size != 1 and tile.channels,
    }
    rows = op.rows.size
    if op.batch_invariant and len(walks) == 1 and ix.is_static(rows) and rows <= tile.held:
        return _plan_decode(op, planner, program, columns, strip, context)
    grid = program.grid(op.caches, strip)
    _launch(
        "tiled",
        planner,
        program,
        grid,
        active,
        context,
        epilogue=_results(op, program, columns),
        decodes=False,
    )


def _launch(
    template: str, planner: Planner, program: Program, grid: Sequence[Axis], active: Expr, shared: dict[str, Any],
    **context: Any,
) -> None:  # fmt: skip
    planner.launch(
        TEMPLATES / f"attention_{template}.py.jinja",
        Grid.over(grid).when(active),
        num_warps=program.tile.num_warps,
        num_stages=program.tile.num_stages,
        program=program,
        **shared | context,
    )


def _plan_decode(
    op: Attention, planner: Planner, program: Program, columns: Sequence[Columns], strip: Axis,
    context: dict[str, Any],
) -> None:  # fmt: skip
    count = planner.scalar("splits", ix.ceildiv(op.segments[0].token.size, tiles.INVARIANT_SPLIT))
    axes = (*op.caches, *op.rows.axes, split := Axis("split", count))

    def workspace(name: str, *more: Axis) -> Term:
        own = [axis for axis in (*axes, *more) if axis.size != 1]
        return planner.workspace(name, [axis.size for axis in own], torch.float32)[tuple(own)]

    totals = {"row_max": workspace("split_maxima"), "denominator": workspace("split_denominators")}
    accumulators = workspace("split_accumulators", *op.channels)
    stores = [StoredValue(element, placeholder(name)) for name, element in totals.items()]
    stores += [
        StoredValue(accumulators, placeholder(name), own, op.channels)
        for own, (name, _) in zip(columns, _accumulators(columns), strict=True)
    ]
    epilogue = program.epilogue({store.value: store.value.tensor.name for store in stores}, stores)
    grid = [*op.caches, split, strip]
    _launch("tiled", planner, program, grid, 1, context, epilogue=epilogue, decodes=split)

    merge = Program(planner, "row", op.rows.axes, tiles.INVARIANT_TILED_MERGE, op.pieces)
    columns = merge.columns(op.channels)
    loads: dict[str, tuple[Term, dict[Axis, int]]] = {
        name: (element, {}) for name, element in totals.items()
    } | {
        name: (own.of(accumulators, op.channels), {own.axis: own.block})
        for own, (name, _) in zip(columns, _accumulators(columns), strict=True)
    }
    _launch(
        "tiled_merge",
        planner,
        merge,
        [*op.caches, merge.block],
        1,
        context,
        accumulators=_accumulators(columns),
        splits=count,
        unroll=tiles.MERGE_UNROLL,
        loads={name: merge.load(*pair) for name, pair in loads.items()},
        epilogue=_results(op, merge, columns),
    )


def _tile(op: Attention, planner: Planner) -> tiles.WalkTile:
    itemsize = max(dtype.itemsize for segment in op.segments for dtype in operands.tiled_dtypes(segment))
    depth = max(sum(int(product.axis.size) for product in segment.keys) for segment in op.segments)
    width = int(ix.numel(axis.size for axis in op.channels))
    table = tiles.INVARIANT if op.batch_invariant else tiles.FORWARD.on(planner.device)
    tile = tiles.choose(table, itemsize, max(depth, width))
    shared = not op.batch_invariant and all(_values_are_keys(op, segment) for segment in op.segments)
    walked = depth + (0 if shared else min(width, tile.channels + 64))
    return tiles.fitted(
        tile,
        depth,
        walked,
        itemsize,
        mask_bytes(op.segments, op.rows) * (not op.batch_invariant),
        planner.device,
    )


def _values_are_keys(op: Attention, segment: Segment) -> bool:
    [first, *_], values = segment.keys, Columns.covering(ix.numel(axis.size for axis in op.channels))
    keys = [own.of(first.cached, [first.axis]) for own in Columns.covering(first.axis.size)]
    return all(own.of(segment.scaled_values, op.channels) in keys for own in values)


def _without_common_scale(op: Attention) -> tuple[Scale, list[Masks]]:
    """The scale, and each segment's masks and scores without it."""
    found = [Masks.of(segment) for segment in op.segments]
    scores = [own.inner_score for own in found]
    scales = {s.args[1].detail if s.op == "mul" and s.args[1].op == "const" else 0 for s in scores}
    if op.batch_invariant or len(scales) > 1 or not 1e-30 < (value := min(scales)) < 1e30:
        return Scale(), found
    unscaled = [score.args[0] for score in scores]
    is_cap = value <= _LARGEST_CAP and all(score.op == "rough_tanh" for score in unscaled)
    if all(own.score is own.inner_score for own in found):
        found = [dataclasses.replace(m, score=s, inner_score=s) for m, s in zip(found, unscaled, strict=True)]
        return Scale(value, is_cap=is_cap), found
    # With one summarised mask, a program reads it in every tile or in none. Only a cap gains from that.
    if is_cap and len(found) == 1 and op.summaries:
        found = [dataclasses.replace(found[0], inner_score=unscaled[0])]
        return Scale(value, only_in_bands=True, is_cap=True), found
    return Scale(), found


def _walk(
    op: Attention, program: Program, segment: Segment, found: Masks, columns: Sequence[Columns]
) -> tuple[Walk, Matrix]:
    """The loop over one segment, and its values."""
    exactly = op.batch_invariant
    walk = Walk(
        program, [segment.token], found, op.span(segment), 1, exactly or op.rows.fill(program.tile), exactly
    )
    *key_dtypes, value_dtype = operands.tiled_dtypes(segment)
    products = []
    for which, (product, dtype) in enumerate(zip(segment.keys, key_dtypes, strict=True)):
        suffix = str(which) * (len(segment.keys) > 1)
        query = program.loads(f"{segment.name}q{suffix}", product.left, [product.axis], dtype)
        products.append((query, walk.loads(f"k{suffix}", product.cached, [product.axis], dtype)))
    walk.multiply(products)
    return walk, walk.loads("v", segment.scaled_values, op.channels, value_dtype, columns)


def _accumulators(columns: Sequence[Columns]) -> list[tuple[str, int]]:
    return [
        ("accumulator" + f"_{'ab'[at]}" * (len(columns) > 1), own.block) for at, own in enumerate(columns)
    ]


def _results(op: Attention, program: Program, columns: Sequence[Columns]) -> str:
    known = {MAX: "row_max"} | {
        sum_of(s.name, 0): f"segment{at}_denominator" for at, s in enumerate(op.segments)
    }
    known[sum_of(op.segments[-1].name, 0)] = "denominator"
    (out, _), *others = op.results.items()
    accumulators = [accumulator_of(segment.name) for segment in op.segments]
    whole = [out, *(at for at, value in others if accumulators[0] in tm.reads(value))]
    assert op.coefficient is not None
    stores = [StoredValue(at, value) for at, value in others if at not in whole]
    for own, (name, _) in zip(columns, _accumulators(columns), strict=True):
        known[placeholder(name)] = name
        value = placeholder(name) * op.coefficient
        for condition in normalisation.conditions(op.result, accumulators):  # 0 times NaN would not be 0.
            value = tm.where(condition, value, 0.0)
        stores += [StoredValue(at, value, own, op.channels) for at in whole]
    values = tm.rewrite([store.value for store in stores], {MAX: max_with_nan(op.segments)}.get)
    return program.epilogue(
        known, [dataclasses.replace(s, value=v) for s, v in zip(stores, values, strict=True)]
    )
