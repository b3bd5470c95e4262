"""The two backward kernels of one segment. Each recomputes the weights, and neither needs an atomic.

With `weight = exp(score - max)` and `result = coefficient · Σ weight · value`, a score's gradient is

    weight · (coefficient · Σ grad · value + grad_denominator)

and the derivative of the user's hole carries it on to the products and to the hole's parameters.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusion_backend.codegen.grid import Grid
from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.codegen.tuning import Table
from fusion_backend.ir import gradient
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.evaluate import on_tensors
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.attention import tiles
from fusion_backend.lowerings.attention.masking import ZERO, Masks, Span, passes_nan
from fusion_backend.lowerings.attention.segment import Segment, is_placeholder, placeholder
from fusion_backend.lowerings.attention.term_op import TEMPLATES, TermOp
from fusion_backend.lowerings.attention.walk import Matrix, Program, QueryRows, StoredValue, Walk, mask_bytes

GRAD_SCORE = placeholder("grad_score")
ROW_SHIFT = placeholder(
    "row_shift"
)  # A parameter that is added to a row's scores. Its gradient is the sum of theirs.


@dataclass(frozen=True)
class _Gradients(TermOp):
    caches: tuple[Axis, ...]
    rows: QueryRows
    channels: tuple[Axis, ...]
    segment: Segment  # its operands are plain reads, in the dtypes of the products
    span: Span
    grad: Term  # of the result
    row_max: Term
    coefficient: Term
    grad_denominator: Term
    pieces: int
    operands: tuple[Term, ...]  # where the operands' gradients go
    parameters: tuple[tuple[Term, Term], ...]  # a read in the score, and where its gradient goes

    @property
    def terms(self) -> list[Term]:
        by_row = [self.row_max, self.coefficient, self.grad_denominator]
        return [self.grad, *self.segment.terms, *by_row, *self.span.terms]

    @property
    def outputs(self) -> Sequence[Buffer]:
        return [element.tensor for element in (*self.operands, *(at for _, at in self.parameters))]

    @property
    def _by_row(self) -> dict[str, Term]:
        return {name: getattr(self, name) for name in ("row_max", "coefficient", "grad_denominator")}

    @abc.abstractmethod
    def _summands(self, grad_products: Sequence[Term], weight: Term) -> list[Term]:
        """What each pair of a query and a key adds to the operands' gradients."""

    def _grads(self) -> list[Term]:
        """Of the products and then of the parameters, for one score."""
        wanted = [*self.segment.products, *(read for read, _ in self.parameters)]
        # A masked score's weight of 0 stops its gradient, unless that is NaN.
        score = self.segment.score if passes_nan(self.segment) else Masks.of(self.segment).score
        found = gradient.of_reads([(score, GRAD_SCORE, ())], wanted.__contains__, None)
        found[ROW_SHIFT] = GRAD_SCORE
        return [found.get(term, GRAD_SCORE * ZERO) for term in wanted]

    def reference(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        segment, count = self.segment, len(self.segment.keys)
        weight = tm.apply("exp", segment.score - self.row_max)
        grad_weight = tm.reduce("sum", self.channels, self.grad * segment.values.cached)
        meanings = {GRAD_SCORE: weight * (self.coefficient * grad_weight + self.grad_denominator)}
        grads = tm.rewrite(self._grads(), meanings.get)
        sums = [tm.reduce("sum", [p.axis], p.left * p.cached) for p in segment.keys]
        summands = [*self._summands(grads[:count], weight), *grads[count:]]
        summands = tm.rewrite(summands, dict(zip(segment.products, sums, strict=True)).get)
        evaluate, results = on_tensors(self.inputs, tensors), []
        for at, summand in zip([*self.operands, *(at for _, at in self.parameters)], summands, strict=True):
            total = tm.reduce(
                "sum", [a for a in (*self.rows.axes, segment.token) if a not in at.free], summand
            )
            shares = ix.numel(axis.size for axis in at.free if axis.name == "part")
            results.append(evaluate(tm.cast(total / int(shares), at.dtype), at.indices))
        return results

    @property
    def _itemsize(self) -> int:
        return max(product.cached.dtype.itemsize for product in (*self.segment.keys, self.segment.values))

    def _tile(self, table: Table[tiles.WalkTile], planner: Planner) -> tiles.WalkTile:
        depth = sum(int(product.axis.size) for product in self.segment.keys)
        width = int(ix.numel(axis.size for axis in self.channels))
        itemsize = self._itemsize
        tile = tiles.choose(table.on(planner.device), itemsize, max(depth, width))
        return tiles.fitted(
            tile,
            depth + width,
            depth + width,
            itemsize,
            mask_bytes([self.segment], self.rows),
            planner.device,
        )

    def _products(self, queries: Any, keys: Any) -> list[tuple[Matrix, Matrix]]:
        suffixes = [str(which) * (len(self.segment.keys) > 1) for which in range(len(self.segment.keys))]
        return [
            (
                queries(f"q{n}", p.left, [p.axis], p.left.dtype),
                keys(f"k{n}", p.cached, [p.axis], p.left.dtype),
            )
            for n, p in zip(suffixes, self.segment.keys, strict=True)
        ]

    def _chain(self, walk: Walk, walked: Sequence[Matrix]) -> tuple[dict[str, Any], list[StoredValue]]:
        """What a template needs to go from `grad_score` to its sums, and the stores of those sums."""
        grads = self._grads()
        walk.code.define(GRAD_SCORE, "grad_score")

        def guarded(term: Term) -> Term:
            """A masked score has no gradient, whatever the hole reads there."""
            reads_data = not all(map(is_placeholder, tm.reads(term)))
            return tm.where(tm.apply("eq", GRAD_SCORE, 0.0), 0.0, term) if reads_data else term

        holes, sums, stores = {}, [], []
        for which, (product, matrix) in enumerate(zip(self.segment.keys, walked, strict=True)):
            grad, name = grads[which], f"grad_product{which or ''}"
            # A constant scale waits until after the sum: before it, small gradients would flush to zero in float16.
            scale = grad.args[1] if grad.op == "mul" and grad.args[1].op == "const" else None
            if (hole := guarded(grad.args[0] if scale else grad)) is not GRAD_SCORE:
                holes[name] = hole
            sums.append((name, name if name in holes else "grad_score", matrix))
            for own, block in zip(matrix.columns, matrix.names, strict=True):
                total = placeholder(f"sum_{block}")
                stores.append(
                    StoredValue(self.operands[which], total * scale if scale else total, own, [product.axis])
                )
        totals, writes = [], []
        for which, (read, element) in enumerate(self.parameters):
            holes[name := f"grad_parameter{which}"] = guarded(grads[len(walked) + which])
            if self.segment.token in read.free and read.free.intersection(self.rows.axes):
                writes.append(walk.store(element, name))
            else:
                totals.append(name)
                stores.append(StoredValue(element, placeholder(f"sum_{name}")))
        return {"holes": walk.assign(**holes), "sums": sums, "totals": totals, "writes": writes}, stores

    def _launch(
        self,
        planner: Planner,
        program: Program,
        grid: Sequence[Axis],
        stores: Sequence[StoredValue],
        **context: Any,
    ) -> None:
        known = {
            read: read.tensor.name
            for store in stores
            for read in tm.reads(store.value)
            if is_placeholder(read)
        }
        planner.launch(
            TEMPLATES / f"{type(self).name}.py.jinja",
            Grid.over(grid),
            num_warps=program.tile.num_warps,
            num_stages=program.tile.num_stages,
            program=program,
            cuts=self._itemsize == 4,
            sums=[*known.values()],
            log2_e=math.log2(math.e),
            epilogue=program.epilogue(known, stores),
            **context,
        )


@dataclass(frozen=True)
class QueryGradients(_Gradients, name="attention_query_gradients"):
    """The gradients of the queries, and of the parameters that are not the keys' alone."""

    def _summands(self, grad_products: Sequence[Term], weight: Term) -> list[Term]:
        return [grad * p.cached for grad, p in zip(grad_products, self.segment.keys, strict=True)]

    def plan(self, planner: Planner) -> None:
        segment, values = self.segment, self.segment.values.cached
        program = Program(
            planner, "row", self.rows.axes, self._tile(tiles.QUERY_GRADIENTS, planner), self.pieces
        )
        from_first = self.rows.fill(program.tile) and not any(
            segment.token in read.free for read, _ in self.parameters
        )
        walk = Walk(program, [segment.token], Masks.of(segment), self.span, from_first=from_first)
        products = self._products(program.loads, walk.loads)
        grad = program.loads("grad", self.grad, self.channels, values.dtype)
        walk.multiply(products)
        grad_weight = program.product(grad, walk.loads("v", values, self.channels, values.dtype))
        chain, stores = self._chain(walk, [keys for _, keys in products])
        by_row = program.code.assign(**{n: tm.substitute(t, program.place) for n, t in self._by_row.items()})
        context = {"walk": walk, "by_row": by_row, "grad_weight": grad_weight, "chain": chain}
        self._launch(planner, program, program.grid(self.caches), stores, **context)


@dataclass(frozen=True)
class KeyGradients(_Gradients, name="attention_key_gradients"):
    """The gradients of the keys, of the values, and of the parameters that only keys have.

    Each of `part.size` programs takes some of the rows, and writes a sum of its own.
    """

    part: Axis
    revived: tuple[Term, ...]  # the first row that reaches masked keys, and one past the last
    values_nan: Term | None  # NaN where the values' gradients are, for a dead row's sake; else 0

    @property
    def terms(self) -> list[Term]:
        return [*super().terms, *self.revived, *filter(None, [self.values_nan])]

    def _summands(self, grad_products: Sequence[Term], weight: Term) -> list[Term]:
        keys = [grad * p.left for grad, p in zip(grad_products, self.segment.keys, strict=True)]
        scaled = weight * self.coefficient
        if self.segment.drops_nan:
            scaled = tm.where(tm.apply("eq", self.coefficient, 0.0), 0.0, scaled)
        return [*keys, self._with_nan(scaled * self.grad)]

    def _with_nan(self, grad_value: Term) -> Term:
        return grad_value + self.values_nan if self.values_nan else grad_value

    def plan(self, planner: Planner) -> None:
        if self._tile(tiles.KEY_GRADIENTS, planner).channels:
            self._plan(planner, tiles.KEY_GRADIENTS, of_keys=True, of_values=True)
        else:  # Both sums at once would not fit in registers.
            self._plan(planner, tiles.KEY_GRADIENTS, of_keys=True, of_values=False)
            self._plan(planner, tiles.VALUE_GRADIENTS, of_keys=False, of_values=True)

    def _plan(self, planner: Planner, table: Table[tiles.WalkTile], of_keys: bool, of_values: bool) -> None:
        segment, values = self.segment, self.segment.values.cached
        program = Program(planner, "token", [segment.token], self._tile(table, planner), self.pieces)
        walk = Walk(program, self.rows.axes, Masks.of(segment), self.span, self.rows.alike)
        products = self._products(walk.loads, program.loads)
        walk.multiply([pair[::-1] for pair in products])
        grad = walk.loads("grad", self.grad, self.channels, values.dtype)
        context: dict[str, Any] = {
            "chain": None,
            "name": f"attention_{'key' if of_keys else 'value'}_gradients",
        }
        stores: list[StoredValue] = []
        if of_keys:
            context["chain"], stores = self._chain(walk, [queries for queries, _ in products])
            context["grad_weight"] = program.product(
                program.loads("v", values, self.channels, values.dtype), grad
            )
        if of_values:
            stores += [
                StoredValue(self.operands[-1], self._with_nan(placeholder(f"sum_{name}")), own, self.channels)
                for own, name in zip(grad.columns, grad.names, strict=True)
            ]
        by_row = {name: t for name, t in self._by_row.items() if of_keys or t is not self.grad_denominator}
        self._launch(
            planner,
            program,
            program.grid(self.caches, self.part),
            stores,
            walk=walk,
            by_row=walk.assign(**by_row),
            grad=of_values and grad,
            drops_nan=segment.drops_nan,
            parts=self.part.size,
            revived=program.code.assign(
                **dict(zip(("first_revived", "last_revived"), self.revived, strict=False))
            ),
            **context,
        )
