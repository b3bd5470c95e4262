"""The part of the graph that may be one attention."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from torch import fx

from fusion_backend._torch import dynamo
from fusion_backend.codegen.tile import unsupported
from fusion_backend.ir import term as tm
from fusion_backend.ir.term import Term
from fusion_backend.matching import inlining, prefilter
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.match import Unfusable
from fusion_backend.matching.regions import descendants

_MOST_FOLLOWED = 16  # values between the scores and a result of theirs such as a logsumexp


class NotAttention(Unfusable):
    """Something else: neither a match nor a miss."""


@dataclass(frozen=True)
class Region:
    """Each result's element as one term over the tensors before the products."""

    results: dict[Value, Term]  # the attention's, then any with one element for each query
    inside: set[Value]  # the values in those terms that follow from the scores

    @staticmethod
    def of(
        results: list[Value],
        scored: set[fx.Node],
        must: Callable[[Value], bool],
        may: Callable[[Value], bool],
    ) -> Region:
        """`scored` has the nodes that follow from the scores. `must` and `may` are those of `inlining.inlined`."""
        at, terms, inside = min(results, key=lambda value: value.position), {}, set[Value]()
        trains = any(value.fake.requires_grad for value in results)

        def is_outside(value: Value) -> bool:
            return trains and value.node not in scored

        for value in results:
            if value.fake.requires_grad:
                terms[value], opened = inlining.inlined(value[value.axes], at, must, may, lambda _: True)
            else:  # Detached as a whole, it has the same term for the scores as the results that train.
                term, opened = inlining.inlined(value[value.axes], at, must, may, is_outside)
                terms[value] = tm.apply("detach", term) if trains else term
            inside |= {own for own in opened if own.node in scored}
        return Region(terms, inside)

    @property
    def at(self) -> Value:
        return min(self.results, key=lambda value: value.position)

    def check(self, is_missing: Callable[[Value], bool]) -> None:
        """`is_missing` says of a tensor that the terms read whether they should have computed it."""
        for value in (read.tensor for read in tm.reads(*self.results.values())):
            if is_missing(value):
                raise Unfusable(
                    f"`{value.name}` ({value.source}) is an operation that the kernels lack, or is modified in "
                    "place. Write it with elementwise operations that return new tensors to fuse."
                )
            if not value.is_available(self.at):
                raise Unfusable(
                    f"`{value.name}` ({value.source}) is modified in place inside the block. Modify it before "
                    "or after the attention to fuse."
                )
        if reason := unsupported(*self.results.values()):
            raise Unfusable(f"{reason}. Use bfloat16, float16 or float32 to fuse.")

    def check_uses(self) -> None:
        for value in sorted(self.inside - self.results.keys(), key=lambda value: -value.position):
            if users := value.outside_uses(self.inside):
                raise used_elsewhere(value, [user.name for user in users])


@dataclass(frozen=True)
class Candidate:
    """`mix` may be the product of softmax weights with values."""

    mix: Value
    region: Callable[[Value, Value], Region]  # from `mix` to an end after it, in any variant of the graph
    joins: Callable[[Value], bool]  # whether the region may go on to this value after `mix`
    is_quantised: bool
    reports_misses: bool


def used_elsewhere(value: Value, users: Iterable[str]) -> Unfusable:
    return Unfusable(
        f"`{value.name}` ({value.source}), which follows from the scores, is also returned or "
        f"used by `{next(iter(users))}`, so it must be written out. Drop that use to fuse."
    )


def why_unreadable(value: Value) -> str | None:
    """For a softmax or SDPA that has no form in index notation."""
    if any(operand.has_size_from_data for operand in value.operands):
        return "its length is read from a tensor by the host. Pass the length as an int, or mask with it, to fuse."
    recording = value.graph.trace.recording(value.node)
    has_dropout = recording and not recording.repeatable and prefilter.SDPA in value.operations
    return "it has dropout. Set dropout_p=0 to fuse." if has_dropout else None


def with_row_results(
    written_out: Callable[[list[Value], set[fx.Node]], Region],
    mix: Value,
    products: Collection[Value],
    end: Value,
) -> Region:
    """The region of `end`, and of whatever else must be had from the scores that `products` compute.

    `written_out` gets the results, and the nodes that follow from the scores.
    """

    def region(*results: Value) -> Region:
        return written_out([*results], descendants([mix, *products], max(results, key=lambda v: v.position)))

    others = _row_results(alone := region(end), mix, products)
    return region(end, *others) if others else alone


def _row_results(region: Region, mix: Value, products: Collection[Value]) -> list[Value]:
    """What else the user takes from the scores, if it is smaller than they are, as a logsumexp is."""
    if not products:
        return []
    [end], size = region.results, min(product.count for product in products)
    inside, after_mix = set(region.inside), descendants([mix], end)
    pending = sorted((v for v in inside if v.node not in after_mix), key=lambda value: value.position)
    scored_until = functools.cache(functools.partial(descendants, products))
    for value in pending:
        users = [_as_value(value.graph, node) for node in value.outside_uses(inside)]
        known = [user for user in users if user and user.body and not user.operations & prefilter.PRODUCTS]
        if value.count < size:  # Go on to the end of `max + log(sum)`.
            scored = scored_until(max([end, *known], key=lambda v: v.position))
            known = [u for u in known if inlining.is_pointwise(u) and u.count == value.count]
            known = [u for u in known if all(source.node in scored for source in u.sources)]
        if len(known) == len(users) and len(inside) < len(region.inside) + _MOST_FOLLOWED:
            pending += [user for user in dict.fromkeys(known) if user not in inside]
            inside |= set(known)
    return [
        value for value in pending if value.count < size and not value.is_view and value.outside_uses(inside)
    ]


def _as_value(graph: Graph, node: fx.Node) -> Value | None:
    """The tensor that `node` computes, or the one of several that is used, as of `max(dim)`."""
    if isinstance(dynamo.example(node), tuple) and len(used := graph.trace.consumers(node)) == 1:
        node = used[0]
    return graph.value(node) if dynamo.is_fake(dynamo.example(node)) else None
