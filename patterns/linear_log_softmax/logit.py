"""The hole between the product and the softmax, and the tensors that it and the product read."""

from __future__ import annotations

import functools
import itertools
from typing import Any

from fusion_backend.arguments import FLOATS
from fusion_backend.codegen.naming import POINTER, roles
from fusion_backend.codegen.plan import Buffer
from fusion_backend.codegen.products.product import allows_tf32
from fusion_backend.codegen.tile import unsupported
from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.linear_log_softmax.head import PRODUCT, Head, WeightedSum, element
from fusion_backend.matching import prefilter
from fusion_backend.matching.builder import Builder
from fusion_backend.matching.graph import Value
from fusion_backend.matching.regions import may_be_one_sample
from fusion_backend.matching.unfusable import Unfusable
from fusion_backend.patterns.linear_log_softmax import skeleton
from fusion_backend.patterns.linear_log_softmax.adapter import Adapter
from fusion_backend.patterns.linear_log_softmax.readers import opened
from fusion_backend.patterns.linear_log_softmax.uses import LogitUses

# The ops that the kernels compute with the same bits as Inductor does.
_SAME_BITS = frozenset(
    {"add", "sub", "mul", "div", "neg", "tanh", "where", "masked_fill", "clamp", "clamp_min", "clamp_max"}
)


class Logit:
    """An element of `logits`, for an op that goes before `at`. The product stays as it is if it `is_needed`.

    `ranked` is the value whose `argmax` is wanted: `logits`, or one of their shape that comes before them.
    """

    def __init__(
        self, uses: LogitUses, logits: Value, dim: int, at: Value, is_needed: bool, sums: list[WeightedSum],
        ranked: Value | None,
    ) -> None:  # fmt: skip
        weights = [own.weight for own in sums]
        self._uses, self._invariant = uses, at.graph.options.batch_invariant
        hole = [own for own in uses.elementwise if uses.product.position < own.position <= logits.position]
        # The kernels start from `source`. Under batch invariance, a hole that they might round differently stays out.
        self.source = logits if self._invariant and not all(map(_has_same_bits, hole)) else uses.product
        self._rows = [axis for own, axis in enumerate(logits.axes) if own != dim and axis != 0]
        self._count = ix.extent(self._rows)
        self._token = Axis("token", self._count if ix.is_static(self._count) else ix.size_symbol("tokens"))
        self._word = Axis("word", logits.shape[dim])
        self._inputs: dict[str, tuple[Term, list[Axis]]] = {}  # by name: the term, and the op's axes for it
        place = (*logits.axes[:dim], self._word, *logits.axes[dim + 1 :])
        holes = [self._hole(logits[place], self._invariant)]
        holes += [self._hole(ranked[place], rounds=True)] if ranked else []
        read = self._read_of_source([*holes, *weights])
        autocast = dict(at.graph.trace.modes[at.node].autocast).get(at.fake.device.type) or read.dtype
        self._depth: Axis | None = None
        self.adapter: Adapter | None = None
        if not is_needed and self.source is uses.product and autocast == read.dtype:
            holes = self._take_product(read, holes)
        self._logit, *rest = self._carried([*holes, *weights], read)
        self._ranked = rest.pop(0) if ranked else None
        self._sums = tuple(WeightedSum(new, old.is_shifted) for new, old in zip(rest, sums, strict=True))
        if self._depth is None:
            self._inputs["logits"] = read, [self._token, self._word]

    def head(self, labels: int, means: tuple[str, ...]) -> Head:
        rank = self.adapter.columns if self.adapter else 0
        depth = None if self._depth is None else Axis(self._depth.name, self._depth.size + rank)
        return Head(
            self._token, self._word, depth, "bias" in self._inputs, self.source.dtype, self._logit, labels, means,
            self._sums, self._ranked, rank, self._invariant, self._invariant and allows_tf32(),
        )  # fmt: skip

    def tensors(self, builder: Builder) -> dict[str, Any]:
        def tensor(term: Term, axes: list[Axis]) -> Any:
            if term.op in ("cast", "detach"):  # The evaluator would take a whole weight through float32.
                inner = tensor(term.args[0], axes)
                return inner.detach() if term.op == "detach" else inner.to(term.dtype)
            if axes[:1] != [self._token]:
                return builder.tensor(term, axes)
            shape = [builder.size(self._count), *(int(axis.size) for axis in axes[1:])]
            return builder.tensor(term, [*self._rows, *axes[1:]]).reshape(shape)

        found = {name: tensor(term, axes) for name, (term, axes) in self._inputs.items()}
        return self.adapter.joined(found) if self.adapter else found

    def _hole(self, element: Term, rounds: bool) -> Term:
        """How `element` follows from `source`. With `rounds` it gets the bits that eager would give it."""
        return algebra.inline([element], functools.partial(self._expand, rounds=rounds))[0]

    def _expand(self, term: Term, rounds: bool) -> Term | None:
        value = term.tensor
        if value in self._uses.elementwise and value is not self.source:
            return opened(term, rounds)
        if isinstance(value, Value) and value is not self.source:
            source = algebra.peel(term)
            body = algebra.opened(source)
            return body if body and body.op == "const" else None if source is term else source
        if term.op == "cast" and not rounds and algebra.is_skippable(term):
            return term.args[0] if any(read.tensor in self._uses.large for read in tm.reads(term)) else None
        divisor = term.args[1].detail if term.op == "div" and term.args[1].op == "const" else 0
        if self.source.fake.is_cuda and 1e-30 < abs(divisor) < 1e30:  # As PyTorch and Inductor do on a GPU.
            return term.args[0] * (1 / divisor)
        return None

    def _read_of_source(self, terms: list[Term]) -> Term:
        """The one element of `source` that `terms` read, if the kernels can compute them."""
        [read, *others] = [read for read in tm.reads(*terms) if read.tensor is self.source]
        if others or not read.free >= {*self._rows, self._word}:
            raise Unfusable("it mixes several logits before the softmax. Do that before the product to fuse.")
        if reason := unsupported(*terms) if read.dtype in FLOATS else f"its logits are {read.dtype}":
            raise Unfusable(f"{reason}. Use bfloat16, float16 or float32 to fuse.")
        return read

    def _take_product(self, read: Term, holes: list[Term]) -> list[Term]:
        """Lets the kernels compute the product and its adapter, if they can. Returns what is left of `holes`."""
        # Under batch invariance, an update must be rounded and added as it is where all the logits are wanted.
        # So it must for eager's ties, where 16-bit logits are ranked.
        is_rounded = self._invariant or (len(holes) > 1 and read.dtype.itemsize == 2)
        adapter = None if is_rounded else Adapter.added_to(read, holes, self._word)
        left = adapter.removed_from(holes) if adapter else holes
        if self._has_large_input(left, read) or (depth := self._operands(read, adapter)) is None:
            return holes
        self._depth, self.adapter = depth, adapter
        return left

    def _has_large_input(self, holes: list[Term], product: Term) -> bool:
        """Whether `_carried` would make an input with an element for each logit."""
        parts = tm.walk(holes, lambda term: term.args if product in tm.reads(term) else ())
        return any(
            self._word in own.free and len(own.free) > 1 and product not in tm.reads(own) for own in parts
        )

    def _carried(self, terms: list[Term], product: Term) -> list[Term]:
        """`terms` for the op. Each largest subterm that does not depend on the product becomes an input."""
        names, numbers = roles(terms), itertools.count()

        def as_input(term: Term) -> Term | None:
            if term is product:
                return PRODUCT
            reads = tm.reads(term)
            if isinstance(term.tensor, Buffer) or product in reads or not (reads or term.free):
                return None
            axes = [self._token] * bool(term.free - {self._word}) + [self._word] * (self._word in term.free)
            name = f"{names[reads[0]] if reads else 'position'}{next(numbers)}{POINTER}"
            self._inputs[name] = term, axes
            return element(name, term.dtype, *axes)

        return algebra.inline(terms, as_input)

    def _operands(self, read: Term, adapter: Adapter | None) -> Axis | None:
        """Notes the operands of a plain linear layer, and returns its summed axis. None for any other product."""
        body = algebra.opened(read)
        assert body is not None
        total, *bias = body.args if body.op == "add" else [body]
        if total.op != "sum" or len(total.detail) > 1 or not ix.is_static(total.detail[0].size):
            return None
        depth = Axis("depth", total.detail[0].size)
        factors = (tm.substitute(factor, {total.detail[0]: depth}) for factor in total.args[0].args)
        if not (parts := skeleton.bind_product([depth], [*map(_without_views, factors)], self._word)):
            return None
        hidden, weight = parts
        found = {"hidden": (hidden, [self._token, depth]), "weight": (weight, [self._word, depth])}
        found |= {"bias": (_without_views(bias[0]), [self._word])} if bias else {}
        if any(term.dtype != read.dtype for term, _ in found.values()) or tm.free_axes(*bias) - {self._word}:
            return None
        if any(may_be_one_sample(own.tensor) for own in tm.reads(weight)):
            raise Unfusable("its weight has a dimension of 1, which may be the batch. Squeeze that to fuse.")
        if adapter:
            if adapter.rank.size >= depth.size:  # Then this product is the adapter.
                return None
            found["low"] = adapter.low, [self._token, adapter.rank]
            found["up"] = adapter.up, [self._word, adapter.rank]
        self._inputs |= found
        return depth


def _has_same_bits(value: Value) -> bool:
    """Compilers differ on whether a 16-bit op rounds a float32 tensor of no dimensions before it uses it."""
    narrows = any(not own.shape and own.dtype.itemsize > value.dtype.itemsize for own in value.operands)
    return prefilter.only(value, _SAME_BITS) and not narrows


def _without_views(term: Term) -> Term:
    if term.op in ("cast", "detach"):
        return tm.rebuild(term, [_without_views(term.args[0])])
    return algebra.peel(term, lambda cast: False)
