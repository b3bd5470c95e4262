"""Plans the kernel that walks one part of a segment."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fusion_backend.codegen import printer
from fusion_backend.codegen.plan import Planner
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import index as ix
from fusion_backend.ir import masks
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.attention import tiles
from fusion_backend.lowerings.attention.segment import Product, Segment, codes_of, product_at

TEMPLATES = Path(__file__).parent
SCANNED_TILES = 32  # one bit each
_HALVES = (torch.float16, torch.bfloat16)
_BITS = {torch.bfloat16: 8, torch.float16: 11, torch.float32: 22}  # of a number, that products keep


@dataclass(frozen=True)
class Mask:
    """Which tokens count. `lower` and `upper` limit the loop; for the `scanned` conditions it looks ahead."""

    lower: tuple[Term, ...]
    upper: tuple[Term, ...]
    scanned: tuple[Term, ...]
    conditions: tuple[Term, ...]  # all that the loop's end does not already ensure
    score: Term  # of a token that counts

    @staticmethod
    def of(segment: Segment, row: Axis | None = None) -> Mask:
        products = frozenset(map(product_at, range(len(segment.keys))))
        found, score = masks.unmasked(segment.score, products)
        limits = {condition: masks.limit(condition, segment.token) for condition in found}
        return Mask(
            tuple(limit.at for limit in limits.values() if limit and not limit.upper),
            tuple(limit.at for limit in limits.values() if limit and limit.upper),
            tuple(c for c, limit in limits.items() if limit is None and segment.token in c.free),
            tuple(c for c, limit in limits.items() if not (limit and limit.upper) or row in c.free),
            score,
        )


@dataclass(frozen=True)
class Partials:
    """Where a part leaves its results: the workspaces' elements at these axes."""

    caches: tuple[Axis, ...]
    row: Axis
    part: Axis
    peak: Term
    sums: tuple[Term, ...]
    mixed: Term

    @staticmethod
    def of(planner: Planner, segment: Segment, caches: tuple[Axis, ...], row: Axis, part: Axis) -> Partials:
        axes, channel, count = (*caches, row, part), segment.values.axis, len(segment.factors)
        shape, at = [axis.size for axis in axes], [ix.ZERO if axis.size == 1 else axis for axis in axes]
        totals = planner.workspace(f"{segment.name}totals", (*shape, 1 + count), torch.float32)
        mixes = planner.workspace(f"{segment.name}mixes", (*shape, channel.size), torch.float32)
        sums = tuple(totals[(*at, 1 + which)] for which in range(count))
        return Partials(caches, row, part, totals[(*at, 0)], sums, mixes[(*at, channel)])


@dataclass(frozen=True)
class Operand:
    """How the cached side of a product reaches the tensor cores, and what that asks of the other side."""

    statements: str  # that compute the operand, or the positions that a stored one is gathered from
    load: str
    stored: torch.dtype | None  # None if it is computed
    dtype: torch.dtype  # in the product
    pieces: int  # the other side is split into this many 16-bit numbers
    block: int
    paired: bool = False  # even and odd channels are loaded together


def is_stored(segment: Segment) -> bool:
    """Whether keys and values need no arithmetic, and fit one warp's registers."""
    widths = [sum(_block(product) for product in segment.keys), _block(segment.values)]
    return max(widths) <= 256 and all(_element(p) is not None for p in (*segment.keys, segment.values))


def tokens_per_step(segment: Segment, tile: tiles.SplitTile) -> int:
    widest = max(sum(_bytes(product) for product in segment.keys), _bytes(segment.values))
    return max(tiles.FEWEST_TOKENS, min(tile.elements // block_for(widest), tiles.MOST_TOKENS))


def growing_sizes(segments: Sequence[Segment]) -> list[Expr]:
    """The sizes that a decode loop may change at each step."""
    sizes = [size for s in segments for size in (s.token.size, ix.size_symbol(f"{s.name}parts"))]
    return [symbol for size in sizes for symbol in size.free_symbols]


def program_indices(axes: Sequence[Axis]) -> dict[str, str]:
    """The code for each axis of a flat grid, whose last axis runs fastest."""
    program = Axis("program", ix.numel(axis.size for axis in axes))
    indices, quotient = {}, program
    for axis in reversed([axis for axis in axes if axis.size != 1]):
        outermost = all(other.size == 1 for other in axes[: axes.index(axis)])
        indices[axis.name] = printer.expression(quotient if outermost else ix.Remainder(quotient, axis.size))
        quotient = ix.Quotient(program, axis.size * (1 if quotient is program else quotient.args[1]))
    return dict(reversed(indices.items()))


def plan(
    planner: Planner,
    segment: Segment,
    partials: Partials,
    tile: tiles.SplitTile,
    active: Expr,
    alike_rows: Expr,
    result_dtype: torch.dtype,
) -> None:
    """Launches the kernel where `active` is 1. Runs of `alike_rows` rows share the scanned conditions."""
    row, mask, step = partials.row, Mask.of(segment, partials.row), tokens_per_step(segment, tile)
    # Inside the loop the tokens end at `last`, and so every load stops there.
    token, cached = (Axis(name, ix.size_symbol("last")) for name in ("token", "cached"))

    def at(axis: Axis, term: Term) -> Term:
        return tm.substitute(term, {segment.token: axis})

    scores = Tile(planner, {row: tile.rows, token: step})
    first, last = _limits(mask, segment.token)
    limits = scores.sibling({row: tile.rows})
    keys = []
    for which, product in enumerate(segment.keys):
        suffix = str(which) if len(segment.keys) > 1 else ""
        bits = min(
            _BITS[product.dtype], _BITS.get(product.left.dtype, 8) if product.left.op == "read" else 22
        )
        source = scores.sibling({cached: step, product.axis: _block(product)})
        query = scores.sibling({row: tile.rows, product.axis: _block(product)})
        keys.append(
            {
                "suffix": suffix,
                "depth": product.axis.name,
                "query": query.assign(**{f"q{suffix}": _padded(product.left, product)}),
                "spread": not product.left.free >= {row, product.axis} and tile.rows > 1,
                "operand": _operand(product.map(functools.partial(at, cached)), source, f"k{suffix}", bits),
            }
        )
        scores.define(product_at(which), f"product{suffix}")
    channel = segment.values.axis
    source = scores.sibling({cached: step, channel: _block(segment.values)})
    values = segment.values.map(functools.partial(at, cached))
    holes = {"score": mask.score, "value_scale": segment.values.left}
    holes |= {f"factor{which}": factor for which, factor in enumerate(segment.factors)}
    holes |= {"live": masks.all_of(mask.conditions)} if mask.conditions else {}
    holes = {name: at(token, hole) for name, hole in holes.items() if hole is not tm.const(1, torch.float32)}
    out = scores.sibling({row: tile.rows, channel: _block(segment.values)})
    block = Axis("block", ix.ceildiv(row.size, tile.rows))
    grid = [*partials.caches[:-1], partials.part, *partials.caches[-1:], block]
    planner.launch(
        TEMPLATES / "attention_split.py.jinja",
        [active * ix.numel(axis.size for axis in grid)],
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        varying=growing_sizes([segment]),
        name=f"attention_{segment.name}split",
        program=program_indices(grid),
        torch=torch,
        part=partials.part,
        rows=row.size,
        block_rows=tile.rows,
        blocks=block.size,
        step=step,
        tokens=segment.token.size,
        limits=limits.assign(**{name: t for name, t in (("first", first), ("last", last)) if t is not None}),
        first=first and {"by_row": row in first.free},
        last=last and {"by_row": row in last.free},
        keys=keys,
        values=_paired(values, source, planner, _operand(values, source, "v", max(11, _BITS[result_dtype]))),
        precision="bf16x6" if result_dtype == torch.float32 else "bf16x3",
        holes=scores.assign(**holes),
        has=set(holes),
        sums=range(len(segment.factors)),
        scan=_scan(mask, segment.token, row, scores, step) | {"alike": alike_rows} if mask.scanned else None,
        stores=[
            out.write(partials.peak, "peak"),
            *(out.write(own, f"tl.sum(sum{i}, 1, keep_dims=True)") for i, own in enumerate(partials.sums)),
            out.write(partials.mixed, "mixed"),
        ],
    )


def _scan(mask: Mask, token: Axis, row: Axis, beside: Tile, step: int) -> dict[str, Any]:
    """The conditions that are no limits, for one row and many tiles at once."""
    scanned, condition = Axis("scanned", ix.size_symbol("last")), masks.all_of(mask.scanned)
    counts = tm.substitute(condition, {token: scanned, row: Axis("scanned_row", row.size)})
    code = beside.sibling({scanned: step}).assign(counts=counts)
    return {"code": code, "by_row": row in condition.free, "tiles": SCANNED_TILES}


def _limits(mask: Mask, token: Axis) -> tuple[Term | None, Term | None]:
    """Each row's first token and the end of its tokens, within the segment."""

    def tightest(op: str, limits: Sequence[Term]) -> Term | None:
        if not limits:
            return None
        limit = functools.reduce(functools.partial(tm.apply, op), limits)
        clamped = tm.apply("minimum", tm.apply("maximum", limit, 0), tm.index(token.size))
        return tm.cast(clamped, torch.int32)

    return tightest("maximum", mask.lower), tightest("minimum", mask.upper)


def _block(product: Product) -> int:
    return max(32, block_for(product.axis.size))


def _element(product: Product) -> Term | None:
    """The stored element, if the tensor cores can take it with no arithmetic but an exact conversion."""
    cached = product.cached
    return codes_of(cached) or (cached if cached.op == "read" and cached.dtype in _HALVES else None)


def _bytes(product: Product) -> int:
    """Of one key or value, as the loop holds it."""
    return _block(product) * (_element(product) or product).dtype.itemsize


def _padded(term: Term, product: Product, *axes: Axis) -> Term:
    """`term` with zeros in the lanes past the end of the product's axis, and of `axes`."""
    if term.op == "read" and term.free >= {product.axis, *axes}:
        return term
    for axis in [product.axis] * (_block(product) != product.axis.size) + list(axes):
        term = tm.where(tm.apply("lt", tm.index(axis), tm.index(axis.size)), term, 0.0)
    return term


def _operand(product: Product, source: Tile, variable: str, bits: int) -> Operand:
    """The other side of the product keeps `bits` bits."""
    element = _element(product)
    dtype = product.dtype if element is None else element.dtype if element.dtype in _HALVES else torch.float16
    pieces = -(-bits // _BITS[dtype])
    if element is not None:
        positions = {f"{variable}_position{at or ''}": position for at, position in enumerate(element.args)}
        statements = source.assign(**positions)
        for name, position in positions.items():
            source.define(position, name)
        return Operand(statements, source.load(element), element.dtype, dtype, pieces, _block(product))
    [cached] = (axis for axis in product.cached.free if axis.name == "cached")
    code = source.assign(**{variable: _padded(product.cached, product, cached)})
    return Operand(code, "", None, dtype, pieces, _block(product))


def _paired(values: Product, source: Tile, planner: Planner, plain: Operand) -> Operand:
    """Bytes as pairs, where the layout allows: shared memory can transpose only 16-bit elements."""
    codes, channel = codes_of(values.cached), values.axis
    if codes is None or codes.tensor not in planner.aligned or channel.size % 2:
        return plain
    start = tm.substitute(codes, {channel: ix.ZERO})
    for index, origin, stride in zip(
        codes.indices, start.indices, planner.strides(codes.tensor), strict=True
    ):
        if stride == 1 and index != 0:
            if ix.simplify(index - origin) != channel or ix.exact_quotient(origin, 2) is None:
                return plain
        elif index != origin:
            return plain
    tests = [source.mask(start.free), f"pair < {channel.size // 2}" * (_block(values) != channel.size)]
    mask = " & ".join(f"({test})" for test in tests) if all(tests) else tests[0]
    load = f"tl.load(({source.pointer(start)}).to(tl.pointer_type(tl.int16)) + pair, mask={mask}, other=0)"
    return dataclasses.replace(plain, load=load, paired=True)
