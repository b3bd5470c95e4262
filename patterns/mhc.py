"""Hyper-connections. A token's residual is `n` streams `X[n, H]`; `x` is `X` flattened.

The pre step is whatever has this skeleton:

    products = W x                  at most 80 rows, in one matrix or several
    squares  = Σ x²
    gates    = hole(products, squares)
    mixed    = Σ_i hole(products, squares)[i] · X[i]

with a Sinkhorn among the gates, or the mix, or both. The holes are the user's own code: the rest of
the norm, scales, biases, sigmoids and rounds. A norm that is the mix's only use joins it.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fusion_backend.codegen.plan import Buffer
from fusion_backend.codegen.tile import unsupported
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.mhc.operands import WIDEST, WIDEST_NORM, Gate, Operands
from fusion_backend.lowerings.mhc.pre import MhcPre
from fusion_backend.matching import algebra, limits
from fusion_backend.matching.builder import Builder
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.inputs import Inputs
from fusion_backend.matching.match import Match, Miss, Unfusable
from fusion_backend.matching.norms import normalised_tensors
from fusion_backend.matching.row_epilogue import row_epilogue
from fusion_backend.matching.rowwise import Layout, Region, Rows, may_be_one_sample
from fusion_backend.patterns.mhc_misses import MOST_STREAMS, stray_sinkhorns
from fusion_backend.patterns.mhc_outline import may_have_gates, rest_of_gates
from fusion_backend.registry import register_search

SQUARES = Buffer("squares", (), torch.float32)


@register_search("mhc_pre", priority=20)
def find_pre_steps(graph: Graph) -> Iterator[Match | Miss]:
    residuals = normalised_tensors(graph)
    reported: set[Node] = set()
    for residual in filter(may_have_gates, residuals):
        for step in steps_on(residual):
            yield step.match()
            reported.update(value.node for value in step.region.small)
            if step.region.is_too_large:
                reported |= rest_of_gates(step.region)
    yield from stray_sinkhorns(
        graph, reported, lambda: [PreStep(own, without=()).region for own in residuals]
    )


def steps_on(residual: Rows) -> Iterator[PreStep]:
    """Several steps may read one residual."""
    taken: set[Value] = set()
    while True:
        step = PreStep(residual, without=taken)
        if step.region.is_too_large and step.products:
            yield step
        if step.region.is_too_large or not (own := step.first_group()):
            return
        if others := step.product_values - own:
            step = PreStep(residual, without=taken | others)
        taken |= own
        if step.is_hyper_connection():
            yield step
        if not others:
            return


@dataclass(frozen=True)
class Product:
    """`Σ_k x[k] · weight`, for each point of `axes`: some rows of `W`."""

    value: Value
    weight: Term
    axes: tuple[Axis, ...]

    @property
    def rows(self) -> int:
        return int(ix.numel(axis.size for axis in self.axes))


@dataclass(frozen=True)
class Mix:
    """`Σ_i weight[i] · X[i]`, where `i` is `stream`."""

    layout: Layout
    stream: Axis
    weight: Term


class PreStep:
    """The skeleton and the holes around one residual. It leaves alone the products in `without`."""

    def __init__(self, residual: Rows, without: Collection[Value]) -> None:
        self.residual, self._without = residual, without
        self.products: dict[Buffer, Product] = {}  # by what stands for them in the holes
        self.region = Region(residual, self._summed)
        self.region.grow()
        self.mixes = self._find_mixes() if self.products and not self.region.is_too_large else []

    @property
    def product_values(self) -> set[Value]:
        return {product.value for product in self.products.values()}

    def _summed(self, found: algebra.Contraction, value: Value) -> Term:
        """The skeleton: a sum over the residual is its sum of squares or a product with a weight."""
        column = self.residual.column
        if ix.numel(axis.size for axis in found.axes) == column.size:
            for order in itertools.islice(itertools.permutations(found.axes), 6):
                factors = [tm.substitute(factor, ix.flattened(order, column)) for factor in found.inner]
                if len(factors) == 1 and self._is_square(factors[0]):
                    return SQUARES[()]
                if (weights := self._beside(self.residual.element, factors)) and value not in self._without:
                    return self._product(value, algebra.product(weights))
        raise Unfusable(
            "it is not a product of the tensor that is normalised. Normalise the same tensor to fuse."
        )

    def _is_square(self, term: Term) -> bool:
        square = term.args[0] if term.op == "detach" else term
        if square.op != "square":
            return False
        root = algebra.without_sign(square.args[0])
        root = root if square is term else tm.apply("detach", root)
        return self._beside(self.residual.element, [root]) is not None

    def _beside(self, element: Term, factors: list[Term]) -> list[Term] | None:
        """The other factors, if one of them is this element of the residual."""
        for at, factor in enumerate(factors):
            if algebra.same_element(algebra.peel(factor, algebra.is_skippable, self.region.is_leaf), element):
                return factors[:at] + factors[at + 1 :]
        return None

    def _product(self, value: Value, weight: Term) -> Term:
        anchor = self.region.anchor or value
        if self.residual.row in weight.free or any(
            read.tensor in self.region.wide for read in tm.reads(weight)
        ):
            raise Unfusable("its weight differs from token to token.")
        if any(
            may_be_one_sample(read.tensor) for own in tm.reads(weight) for read in tm.reads(algebra.peel(own))
        ):
            raise Unfusable(
                "its weight has a dimension of size 1, which may be the batch. Squeeze that to fuse."
            )
        if not all(read.tensor.is_available(anchor) for read in tm.reads(weight)):
            raise Unfusable("its weight is computed or modified inside the block. Move that before it.")
        self.region.anchor = anchor
        product = Product(value, weight, ix.by_name(weight.free - {self.residual.column}))
        stand_in = Buffer(f"product{len(self.products)}", (product.rows,), torch.float32)
        self.products[stand_in] = product
        return stand_in[ix.flatten(product.axes, [axis.size for axis in product.axes])]

    def _find_mixes(self) -> list[Mix]:
        """Each mix of the streams, taken past the casts and copies that alone use it."""
        mixes: list[Mix] = []
        for value in sorted(self.region.wide, key=lambda value: value.position):
            hidden = self.residual.per_row(value)
            streams, rest = divmod(int(self.residual.column.size), hidden or 1)
            if value.is_view or not hidden or rest or not 2 <= streams <= MOST_STREAMS:
                continue
            found = (
                self._mix(layout, Axis("r0", streams), hidden) for layout in self.residual.layouts(value)
            )
            if (mix := next(filter(None, found), None)) and self._products_in(mix.weight):
                before = [m for m in mixes if m.layout.value.outside_uses([]) == [value.node]]
                if not before or value.dtype.itemsize <= before[0].layout.value.dtype.itemsize:
                    mixes = [*(m for m in mixes if m not in before), mix]
        return mixes

    def _mix(self, layout: Layout, stream: Axis, hidden: int) -> Mix | None:
        """As one sum over the streams, or spelt out as a sum of one term per stream.

        Streams that lie innermost, as in `[H, n]`, are no mix: the kernels would read them with a stride, far
        more slowly than Inductor.
        """
        column = Axis("column", hidden) if hidden > 1 else ix.ZERO
        addends = algebra.addends(layout.element(column), self.region.is_leaf)
        weights: dict[ix.Expr, Term] = {}
        for addend in addends:
            found = algebra.contraction(addend, self.region.is_leaf)
            if [axis.size for axis in found.axes] != ([stream.size] if len(addends) == 1 else []):
                return None
            if not algebra.may_regroup(*(factor for factor in found.outer if not tm.reads(factor))):
                return None
            factors = [
                tm.substitute(f, dict.fromkeys(found.axes, stream)) for f in (*found.inner, *found.outer)
            ]
            for i in [stream] if found.axes else range(stream.size):
                element = self.residual.at(i * hidden + column)
                if (others := self._beside(element, factors)) is not None and i not in weights:
                    weights[i] = algebra.product(others)
                    break
            else:
                return None
        if len(addends) not in (1, stream.size) or any(column in weight.free for weight in weights.values()):
            return None
        try:
            terms = {i: self.region.express(weight) for i, weight in weights.items()}
        except Unfusable:
            return None
        chosen = (
            w if i == stream else tm.where(tm.apply("eq", tm.index(stream), i), w, 0.0)
            for i, w in terms.items()
        )
        return Mix(layout, stream, functools.reduce(operator.add, chosen))

    def _products_in(self, *terms: Term) -> list[Buffer]:
        read = {term.tensor for term in tm.reads(*terms)}
        return [stand_in for stand_in in self.products if stand_in in read]

    @functools.cached_property
    def gates(self) -> dict[Value, tuple[Layout, Term]]:
        """The small values that depend on a product and are needed outside."""
        needed = self.region.outputs([mix.layout.value for mix in self.mixes[:1]])
        return {
            value: self.region.small[value]
            for value in needed
            if self._products_in(self.region.small[value][1])
        }

    def first_group(self) -> set[Value]:
        """The products of the first step. A second mix or a second Sinkhorn starts another step."""
        results = [term for _, term in self.gates.values()]
        roles = [("mix", mix.weight) for mix in self.mixes] + [
            ("sinkhorn", t) for t in results if has_sinkhorn(t)
        ]
        roles += [("", term) for term in results]
        group: set[Buffer] = set()
        filled: set[str] = set()
        for stand_in in self.products:
            own = {stand_in}
            for _ in self.products:  # Products that meet in one result stay together.
                own = own.union(*(found for _, t in roles if own & (found := set(self._products_in(t)))))
            plays = {role for role, term in roles if role and own.intersection(self._products_in(term))}
            fits = sum(self.products[product].rows for product in group | own) <= WIDEST
            if not group or (fits and not plays & filled):
                group, filled = group | own, filled | plays
        return {self.products[stand_in].value for stand_in in group}

    @property
    def _results(self) -> list[Term]:
        return [term for _, term in self.gates.values()] + [mix.weight for mix in self.mixes[:1]]

    def is_hyper_connection(self) -> bool:
        normalised = any(term.tensor == SQUARES for term in tm.reads(*self._results))
        return normalised and (bool(self.mixes) or any(map(has_sinkhorn, self._results)))

    def match(self) -> Match | Miss:
        assert self.region.anchor is not None
        if self.region.is_too_large:
            return Miss(self.region.anchor, limits.TOO_LARGE)
        products = [self.products[stand_in] for stand_in in self._products_in(*self._results)]
        if (rows := sum(product.rows for product in products)) > WIDEST:
            return Miss(
                self.region.anchor,
                f"the product is {rows} wide, and at most {WIDEST} (8 streams) fit. Use fewer streams to fuse.",
            )
        if reason := unsupported(
            self.residual.element, *(product.weight for product in products), *self._results
        ):
            return Miss(self.region.anchor, f"{reason}. Use bfloat16, float16 or float32 to fuse.")
        return Match(self.region.anchor, self._build)

    def _build(self, builder: Builder) -> dict[Value, Any]:
        residual, mix, inputs = self.residual, next(iter(self.mixes), None), Inputs()
        inputs.size(residual.count, "tokens")
        stream = mix.stream if mix else ix.ZERO
        hidden = int(residual.column.size // (mix.stream.size if mix else 1))
        column = Axis("column", hidden)
        element = residual.at(stream * hidden + column)
        streams = inputs.view("residual", element, [residual.row, stream, column])
        products = {stand_in: self.products[stand_in] for stand_in in self._products_in(*self._results)}
        operands = Operands(streams, self._weight(list(products.values()), inputs))
        first_row = dict(
            zip(products, itertools.accumulate((p.rows for p in products.values()), initial=0), strict=False)
        )

        def for_op(term: Term) -> Term | None:
            if term.tensor in first_row:
                return operands.product(first_row[term.tensor] + term.indices[0])
            if term.tensor in self.region.row_inputs:
                read, axes = self.region.row_inputs[term.tensor]
                return inputs.view(term.tensor.name, read, [residual.row, *axes])[
                    (operands.token, *term.indices)
                ]
            return operands.squares if term.tensor == SQUARES else None

        layouts = [layout for layout, _ in self.gates.values()]
        trains = any(
            value.fake.requires_grad for value in [*self.gates, *([mix.layout.value] if mix else [])]
        )
        last = mix.layout if mix else None
        after: Term | None = None
        if mix and not trains and hidden <= WIDEST_NORM:  # In training the mix must be written anyway.
            stand_in = operands.mixed_element(mix.layout.value.dtype)
            last, after = row_epilogue(residual, mix.layout, column, stand_in, builder.at) or (last, after)
        results = inputs.take(*tm.rewrite(self._results, for_op))
        live = {
            term.tensor for term in tm.walk(results, lambda term: () if term.op == "detach" else term.args)
        }
        for frozen in set(inputs.buffers[2:]) - live:
            inputs.detach(frozen)
        after = inputs.take(after)[0] if after else None
        op = MhcPre(
            operands,
            parameters=inputs.buffers[2:],
            gates=tuple(
                Gate(to.axes, term, to.value.dtype) for to, term in zip(layouts, results, strict=False)
            ),
            mix=results[-1] if mix else None,
            mix_dtype=last.value.dtype if last else streams.dtype,
            trains=trains,
            batch_invariant=builder.at.graph.options.batch_invariant,
            after_mix=after,
        )
        layouts += [last] if last else []
        outputs = inputs.call(op, builder)
        return {
            to.value: builder.shaped_like(to.value, outputs[at], to.order) for at, to in enumerate(layouts)
        }

    def _weight(self, products: list[Product], inputs: Inputs) -> Buffer:
        """All the rows as one matrix. A weight that is only widened, or cast by autocast, is read as stored."""
        column = self.residual.column
        weights = [product.weight for product in products]
        terms = [
            algebra.peel(w.args[0] if w.op == "cast" and algebra.is_skippable(w) else w) for w in weights
        ]
        dtype = functools.reduce(
            torch.promote_types, (t.dtype if t.op in ("read", "cast") else torch.float32 for t in terms)
        )

        def make(builder: Builder) -> Any:
            blocks = [
                builder.tensor(tm.cast(term, dtype), [*product.axes, column]).reshape(
                    product.rows, int(column.size)
                )
                for term, product in zip(terms, products, strict=True)
            ]
            return torch.cat(blocks) if len(blocks) > 1 else blocks[0]

        return inputs.add(
            Buffer("weight", (sum(product.rows for product in products), column.size), dtype), make
        )


def has_sinkhorn(result: Term) -> bool:
    """Whether a square matrix is summed along one axis and later along the other."""
    summed: dict[Term, frozenset[Axis]] = {}
    for term in tm.walk([result]):
        summed[term] = frozenset().union(*(summed[arg] for arg in term.args))
        if (
            term.op == "sum"
            and len(term.detail) == 1
            and [a.size for a in term.free] == [term.detail[0].size]
        ):
            summed[term] |= set(term.detail)
    return len(summed[result]) > 1
