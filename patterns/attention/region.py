"""The part of the graph that may be one attention."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from fusion_backend.codegen.tile import unsupported
from fusion_backend.ir import term as tm
from fusion_backend.ir.term import Term
from fusion_backend.matching import prefilter
from fusion_backend.matching.graph import Value
from fusion_backend.matching.match import Unfusable


class NotAttention(Unfusable):
    """Something else: neither a match nor a miss."""


@dataclass(frozen=True)
class Region:
    """Each result's element as one term over the tensors before the products."""

    results: dict[Value, Term]  # the attention's, then any with one element for each query
    inside: set[Value]  # the values in those terms that follow from the scores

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
    region: Callable[
        [Value, Value], Region
    ]  # from `mix` to an end that follows from it, in any variant of the graph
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
