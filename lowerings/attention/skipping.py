"""Decides which tiles of the cache a program of the split kernel need not read.

Three ways, cheapest first. A mask that compares the position with something limits the loop. Any other
mask of -inf is scanned ahead of the loop. A finite mask, such as `finfo.min`, is scanned with the scales:
a token is left out only if its weight is exactly 0 whatever its codes are, so no result changes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from fusion_backend.codegen.tile import Tile
from fusion_backend.ir import index as ix
from fusion_backend.ir import masks
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.attention.masking import Masks, bound, joined
from fusion_backend.lowerings.attention.operands import are_fields
from fusion_backend.lowerings.attention.segment import (
    CacheProduct,
    Segment,
    codes_of,
    placeholder,
    product_at,
)

SCANNED_TILES = 32  # one bit each
FINITE_MASK_BELOW = -1000.0  # a lower bias may be a mask, so the kernel scans it


@dataclass(frozen=True)
class Mask:
    """Which of a segment's tokens count for a row."""

    first: Term | None
    last: Term | None  # one past
    conditions: tuple[Term, ...]  # those that are no limits
    finite_mask: Term | None  # where a finite mask applies
    score: Term  # of a token that counts

    @staticmethod
    def of(segment: Segment) -> Mask:
        found = Masks.of(segment)
        conditions = tuple(c for c in found.infinite if masks.limit(c, segment.token) is None)
        first, last = (bound(found.infinite, segment.token, upper) for upper in (False, True))
        return Mask(first, last, conditions, _finite_mask(segment, found.score), found.score)

    def scanned_axes(self, segment: Segment) -> frozenset[Axis]:
        """The axes that a scan depends on. There is no scan unless the token is among them."""
        weighed = [segment.score, segment.values.left, *segment.factors] if self.finite_mask else []
        return frozenset().union(*(term.free for term in (*self.conditions, *weighed)))


@dataclass(frozen=True)
class Scan:
    """Code for one row and many tiles at once."""

    counts: str  # sets `counts`: what the conditions leave
    finite_mask: str  # sets `finite_mask`
    weighs: str  # sets each token's `highest` and `lowest` score and its `scales`, and `lowest_first`
    by_row: bool
    tiles: int = SCANNED_TILES

    @staticmethod
    def of(segment: Segment, mask: Mask, row: Axis, beside: Tile, step: int) -> Scan | None:
        if segment.token not in mask.scanned_axes(segment):
            return None
        scanned = Axis("scanned", ix.size_symbol("last"))
        tile = beside.sibling({scanned: step})
        tile.define(reach := placeholder("reach"), "reach")
        holes: list[dict[str, Term]] = [
            {"counts": masks.all_of(mask.conditions)} if mask.conditions else {},
            {},
            {},
        ]
        if mask.finite_mask is not None:
            ends = [tm.rewrite([segment.score], {product_at(0): end}.get)[0] for end in (reach, -reach)]
            lowest = tm.apply("minimum", *ends)
            holes[1] = {"finite_mask": mask.finite_mask}
            holes[2] = {
                "highest": tm.apply("maximum", *ends),
                "lowest": lowest,
                "lowest_first": tm.substitute(lowest, {segment.token: ix.ZERO}),
                "scales": joined(
                    "add", [tm.cast(t, torch.float32) for t in (segment.values.left, *segment.factors)]
                ),
            }
        places = {segment.token: scanned, row: Axis("scanned_row", row.size)}
        code = [tile.assign(**{name: tm.substitute(t, places) for name, t in own.items()}) for own in holes]
        return Scan(code[0], code[1], code[2], row in mask.scanned_axes(segment))


def _finite_mask(segment: Segment, score: Term) -> Term | None:
    """Where a large finite mask applies, if the score is monotonic in one product of integer codes."""
    if len(segment.keys) != 1 or not all(map(_has_small_integers, (*segment.keys, segment.values))):
        return None
    if any(term.op in tm.REDUCTIONS for term in tm.walk([score])):
        return None
    found = []
    while score is not product_at(0):
        path = [at for at, arg in enumerate(score.args) if product_at(0) in tm.walk([arg])]
        allowed = {"add": (0, 1), "sub": (0, 1), "mul": (0, 1), "div": (0,), "where": (1, 2), "tanh": (0,)}
        if len(path) != 1 or path[0] not in allowed.get(score.op, ()):
            return None
        if score.op == "where" and _may_be_a_mask(fill := score.args[3 - path[0]], segment.token):
            found.append(score.args[0] if path == [2] else tm.apply("logical_not", score.args[0]))
        elif score.op in ("add", "sub") and _may_be_a_mask(fill := score.args[1 - path[0]], segment.token):
            found.append(tm.apply("lt", fill if score.op == "add" else -fill, FINITE_MASK_BELOW))
        score = score.args[path[0]]
    found = [condition for condition in found if segment.token in condition.free]
    return joined("logical_or", found) if found else None


def _has_small_integers(product: CacheProduct) -> bool:
    read = codes_of(product.cached)
    return not read.dtype.is_floating_point if read else are_fields(product)


def _may_be_a_mask(fill: Term, token: Axis) -> bool:
    if fill.op == "read":
        return token in fill.free
    return any(
        t.op == "const" and -FINITE_MASK_BELOW < abs(t.detail) < math.inf for t in tm.walk([fill])
    ) or (fill.op == "cast" and _may_be_a_mask(fill.args[0], token))
