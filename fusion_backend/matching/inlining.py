"""Writes a stretch of the graph out as one term, with the cheap code that feeds it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator

import torch
from torch import fx

from fusion_backend.codegen.tile import unsupported
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.term import Term
from fusion_backend.matching import algebra
from fusion_backend.matching.graph import Value

_LONGEST_TAIL = 8
_TAIL = {"read", "cast", "mul", "div", "add", "sub", "where", "detach"}


def is_pointwise(value: Value) -> bool:
    return value.body is not None and not any(term.op in tm.REDUCTIONS for term in tm.walk([value.body]))


def selects(value: Value) -> bool:
    """Whether `value` only picks elements of others: a view, a copy, a gather or a `cat`."""

    def choices(term: Term) -> Iterable[Term]:
        return term.args[1:] if term.op == "where" else term.args if term.op == "detach" else ()

    return value.body is not None and all(
        t.op in ("read", "where", "detach", "const") for t in tm.walk([value.body], choices)
    )


def is_free(value: Value) -> bool:
    """Whether computing `value` where it is used costs nothing beside reading it."""
    if (body := value.body) is None or not is_pointwise(value):
        return False
    if body.op in ("read", "const", "detach") or value.dtype in (torch.bool, torch.int32, torch.int64):
        return True
    if body.op == "cast":
        return value.dtype.itemsize > 1 and (
            algebra.is_exact(body) or not body.args[0].dtype.is_floating_point
        )
    return body.op in ("mul", "div", "neg") and sum(bool(arg.free) for arg in body.args) <= 1


def inlined(
    root: Term, at: Value, must: Callable[[Value], bool], may: Callable[[Value], bool]
) -> tuple[Term, set[Value]]:
    """`root` for code placed before `at`, and the values that it computes in place of reading them.

    Those are the values that `must` holds, and those that `may` holds whose own inputs are still there.
    """
    opened: set[Value] = set()

    def expand(term: Term) -> Term | None:
        if term.op == "detach":
            stops = at.fake.requires_grad and any(read.tensor.fake.requires_grad for read in tm.reads(term))
            return None if stops else term.args[0]
        value = term.tensor
        if not isinstance(value, Value) or value.body is None:
            return None
        if not must(value):
            intact = all(read.tensor.is_available(at) for read in tm.reads(value.body))
            if not (may(value) and intact) or unsupported(value.body):
                return None
        opened.add(value)
        return algebra.opened(term)

    return algebra.inline([root], expand)[0], opened


def descendants(values: Iterable[Value], until: Value) -> set[fx.Node]:
    """The nodes of `values`, and all that is computed from them up to `until`."""
    position = until.graph.trace.position
    found = {value.node for value in values}
    pending = list(found)
    while pending:
        users = [
            user for user in pending.pop().users if user not in found and position[user] <= until.position
        ]
        found.update(users)
        pending += users
    return found


def tail(value: Value, taken: Collection[fx.Node]) -> Iterator[Value]:
    """`value`, then each copy, cast or scaling that alone uses the one before: a kernel's epilogue."""
    for _ in range(_LONGEST_TAIL):
        yield value
        users = set(value.outside_uses([]))
        if len(users) != 1 or (node := users.pop()) in taken or node not in value.graph.trace.recordings:
            return
        if not isinstance(node.meta.get("example_value"), torch.Tensor):
            return
        after = value.graph.value(node)
        if after.body is None or not is_pointwise(after) or after.body.op not in _TAIL:
            return
        narrows = after.dtype.is_floating_point and 1 < after.dtype.itemsize <= value.dtype.itemsize
        if not narrows or ix.numel(after.shape) != ix.numel(value.shape):
            return
        value = after
