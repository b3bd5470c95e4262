"""Gives a block's products the operands that the user wrote.

To bind a norm and a product to one `x`, the binder moves the norm's factor past the product, and its gain to the
weight. The sums of those operands may overflow or flush to zero where eager's do not, so a generated kernel has none.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.term import Term
from fusion_backend.matching import inlining, regions
from fusion_backend.matching.graph import Value
from fusion_backend.matching.skeleton import language, rows, scopes
from fusion_backend.matching.skeleton.binding import BoundSum
from fusion_backend.matching.skeleton.bound import Bound, as_stored
from fusion_backend.matching.unfusable import Unfusable

_REGROUPED = (
    "its sum might overflow or flush to zero if its factors were multiplied in another order. "
    "Multiply each operand out first, and then the two, to fuse."
)


def as_written(m: Bound) -> Bound:
    """`m` with each norm and gain back on its operand."""
    outline = m.search.outline
    norms = [own for own in m.binder.sums.values() if language.is_squares(own.form)]
    regrouped = {buffer: own for buffer, own in m.sums.items() if _is_regrouped(own)}
    if not (regrouped and (norms or outline.is_over_rows)) or m.scope.pieces:
        return m
    normalised = {part: tm.reads(as_stored(x))[-1].tensor for own in norms for part, x in own.terms.items()}
    sums, scales = dict(m.binder.sums), {}
    for buffer, own in regrouped.items():
        operands, scales[buffer] = _operands(own)
        computed = {
            part: with_norm(operands.pop(part), normalised.values(), m.result)
            for part in normalised.keys() & operands
        }
        sums[buffer] = dataclasses.replace(own, terms=own.terms | operands, computed=computed)
    products = [sums[buffer] for buffer, own in m.sums.items() if not language.is_squares(own.form)]
    for own in products:
        for other in products:
            shared = [part for part in own.terms.keys() & other.terms if part.free.isdisjoint(own.loose)]
            is_joined = own.form is other.form
            if any(own.terms[p] is not other.terms[p] for p in shared) or (
                is_joined and own.computed != other.computed
            ):
                raise Unfusable(
                    "its products scale their input in different ways. Give them one input to fuse."
                )
    terms = _unscaled([term for _, term in m.results], regrouped, scales)
    results = [(layout, term) for (layout, _), term in zip(m.results, terms, strict=True)]
    return Bound(m.search, m.at, dataclasses.replace(m.binder, sums=sums), results)


def with_norm(operand: Term, sources: Collection[Value], until: Value) -> Term:
    """`operand` in terms of the `sources`, through the pointwise code on them and the sums of their squares."""
    after = regions.descendants(sources, until)

    def opens(term: Term) -> bool:
        if not isinstance(value := term.tensor, Value) or value in sources or value.node not in after:
            return False
        squared = [own for own in rows.summed_squares(value) if own.source in sources]
        return inlining.is_pointwise(value) or 0 < len(squared) == len(algebra.reductions(value.body))

    return regions.backward(operand, opens)


def _is_regrouped(own: BoundSum) -> bool:
    is_product = own.written is not None and len(own.terms) == 2 and not own.holes
    return is_product and bool(own.moved or any(term.op in ("mul", "div") for term in own.terms.values()))


def _operands(own: BoundSum) -> tuple[dict[Term, Term], Sequence[Term]]:
    """What the user multiplied, by part, and the constants between that and the sum."""
    assert own.written is not None
    multiplying = scopes.multiplications(own.written)
    found = algebra.contraction(
        own.written, lambda term: term.op == "read" and term.tensor not in multiplying
    )
    summed = [axis for index in language.summed(own.form) for axis in own.axes[index]]
    factors = [tm.substitute(f, ix.flattened(found.axes, ix.position_in(summed))) for f in found.inner]
    if len(factors) == 2 and not tm.reads(*found.outer) and ix.extent(found.axes) == ix.extent(summed):
        for order in (factors, factors[::-1]):
            operands = dict(zip(own.terms, order, strict=True))
            if all(f.free <= {a for i in part.free for a in own.axes[i]} for part, f in operands.items()):
                return operands, found.outer
    raise Unfusable(_REGROUPED)


def _unscaled(
    terms: Sequence[Term], sums: Mapping[Buffer, BoundSum], scales: Mapping[Buffer, Sequence[Term]]
) -> list[Term]:
    """`terms` with `scales` in place of the factors that the binder put after each of `sums`."""

    def stripped(term: Term, args: list[tuple[Term, int]]) -> tuple[Term, int]:
        """The number counts the factors that are still to come."""
        if term.tensor in sums:
            return algebra.product([term, *scales[term.tensor]]), sums[term.tensor].moved
        if args and args[0][1]:
            return args[0][0], args[0][1] - 1
        return tm.rebuild(term, [arg for arg, _ in args]), 0

    return [term for term, _ in tm.fold(terms, stripped)]
