"""Grows the code after a group's products, and finds the values and the writes in which it ends."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from torch import fx

from fusion_backend.arguments import FLOATS
from fusion_backend.codegen.tile import unsupported
from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.term import Term
from fusion_backend.matching import inlining, prefilter, regions
from fusion_backend.matching.graph import Value
from fusion_backend.matching.surgery import is_only_read
from fusion_backend.patterns.projection.linears import Linear
from fusion_backend.patterns.projection.prologue import is_ready_at
from fusion_backend.patterns.projection.writes import CacheWrite

_MOST_VALUES = 256
_WIDEST_ADAPTER = 64
_NEVER = prefilter.SOFTMAXES | prefilter.LOSSES | {prefilter.SDPA}


class CodeAfter:
    """The `values` that a kernel before `at` can compute from `products`, without those that are `refused`."""

    def __init__(
        self, products: Sequence[Linear], at: Value, taken: Collection[fx.Node], refused: Collection[Value]
    ) -> None:
        self._products = {own.value: own for own in products}
        self._at, self._taken, self._refused = at, taken, refused
        self._first, self._count = products[0], sum(own.value.count for own in products)
        self.values = dict.fromkeys(self._products)
        start = self._first.value
        for value in regions.forward(start, lambda v: [*v.users, *self._products], self._joins):
            self.values[value] = None
        self.writes = self._writes()
        self._prune()

    @property
    def results(self) -> list[Value]:
        """The values that other code needs. A value that is only needed in slices gives those instead."""
        found: list[Value] = []
        for owner in (value for value in self.values if not value.is_view and self._uses(value)):
            views = prefilter.nearby([owner], lambda v: [] if v.is_slice else filter(self._is_view, v.users))
            slices = [view for view in views if view.is_slice and is_only_read(view)]
            found += [owner] if self._uses(owner, slices) else filter(self._uses, slices)
        return sorted(found, key=lambda value: value.position)

    def ends(self) -> dict[Value, tuple[Term, Term]]:
        """For each result and each write: an element of it, and the value of that."""
        found = {value: (value[value.axes], self._opened(value[value.axes])) for value in self.results}
        for write in self.writes:
            element = tm.rebuild(write.element, [*map(self._opened, write.element.args)])
            found[write.call] = element, self._opened(write.source[write.source.axes])
        return found

    def _opened(self, read: Term) -> Term:
        """`read` in terms of the products' totals and of values from outside."""

        def expand(term: Term) -> Term | None:
            if term.op == "detach":
                return term.args[0]
            if (value := term.tensor) in self._products:
                return self._products[value].at(term.indices)
            is_opened = isinstance(value, Value) and (value in self.values or self._is_free(value))
            return algebra.opened(term) if is_opened else None

        return algebra.inline([read], expand)[0]

    def _is_free(self, value: Value) -> bool:
        if value.node in self._taken or not (value.body and inlining.is_free(value)):
            return False
        return not unsupported(value.body) and all(self._is_ready(own) for own in value.sources)

    def _is_ready(self, value: Value) -> bool:
        return is_ready_at(self._at, value, self._taken)

    def _is_view(self, value: Value) -> bool:
        return value in self.values and value.is_view

    def _uses(self, value: Value, replaced: Sequence[Value] = ()) -> list[fx.Node]:
        return value.outside_uses([*self.values, *(own.call for own in self.writes)], replaced)

    def _joins(self, value: Value) -> bool:
        if value in self._products:
            return True
        if value in self._refused or value.node in self._taken or len(self.values) > _MOST_VALUES:
            return False
        if value.dtype not in FLOATS or value.fake.requires_grad or value.fake.device != self._at.fake.device:
            return False
        is_adapter = bool(value.operations & prefilter.PRODUCTS)
        if value.operations & _NEVER or not value.count or (value.count > self._count and not is_adapter):
            return False
        if "cat" in value.operations and not self.values.keys() >= {*value.operands}:
            return False  # A `cat` with an outside tensor lengthens a cache.
        if not all(own in self.values or self._is_ready(own) for own in value.operands):
            return False
        if is_adapter and not self._is_adapter(value):
            return False
        if value.body is None or unsupported(value.body) or self.values.keys().isdisjoint(value.sources):
            return False
        sums = [term for term in tm.walk([value.body]) if term.op in tm.REDUCTIONS]
        # A sum over a whole row is the next group's norm. One within a head has a dimension more.
        has_heads = any(len(own.shape) > len(self._first.value.shape) for own in value.operands)
        return not sums or ((is_adapter or has_heads) and all(own.op == "sum" for own in sums))

    def _is_adapter(self, product: Value) -> bool:
        """Whether it widens a few values of each row again, as LoRA does."""
        narrow = [own for own in product.operands if own in self.values and own.count < product.count]
        rank = narrow[0].traced_shape[-1] if len(narrow) == 1 and narrow[0].shape else _WIDEST_ADAPTER + 1
        is_flat = ix.numel(product.shape[:-1]) == self._first.token.size
        return is_flat and rank <= min(
            _WIDEST_ADAPTER, self._first.k.size // 2, product.traced_shape[-1] // 2
        )

    def _writes(self) -> list[CacheWrite]:
        graph, found = self._at.graph, list[CacheWrite]()
        if graph.options.verify:  # Verifying compares results, and would not see a write.
            return found
        for node in sorted({user for value in self.values for user in value.node.users}):
            write = CacheWrite.of(graph, node)
            if not write or write.source not in self.values or write.call in self._refused:
                continue
            aliases = set(graph.trace.aliases(write.cache.node))
            is_apart = all(own.cache.node not in aliases for own in found)
            if is_apart and write.may_move_to(self._at) and self._is_ready(write.positions):
                found.append(write)
        return found

    def _prune(self) -> None:
        """Leaves out the last steps that would only store more: an upcast, or a step from values that escape anyway."""
        for value in reversed([own for own in self.values if own not in self._products and not own.is_view]):
            if len(self._uses(value)) < len(value.outside_uses([])):
                continue
            owners = {_owner(own) for own in value.sources if own in self.values}
            is_upcast = value.body and value.body.op == "cast" and algebra.is_exact(value.body)
            if is_upcast or all(map(self._uses, owners)):
                for own in prefilter.nearby([value], lambda v: filter(self._is_view, v.users)):
                    del self.values[own]


def _owner(value: Value) -> Value:
    return _owner(value.operands[0]) if value.is_view else value
