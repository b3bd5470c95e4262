"""Questions about how values and reads relate to one another."""

from __future__ import annotations

from collections.abc import Sequence

from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.matching import algebra
from fusion_backend.matching.graph import Value

_FARTHEST = 128  # values looked at for one question


def narrowed(value: Value) -> Value:
    """The cast of `value` to a narrower float, if nothing else uses `value`; else `value`."""
    uses = value.outside_uses([])
    for user in value.users:
        if (
            uses == [user.node]
            and user.body
            and user.body.op == "cast"
            and user.body.args[0] is value[user.axes]
        ):
            return user if algebra.is_skippable(user.body) and not algebra.is_exact(user.body) else value
    return value


def follows_from(term: Term, source: Value) -> bool:
    """Whether `source` goes into `term`, not far back."""
    nodes = [read.tensor.node for read in tm.reads(term)]
    for node in nodes:
        if node is source.node or len(nodes) > _FARTHEST:
            return node is source.node
        later = (arg for arg in node.all_input_nodes if source.graph.trace.position[arg] >= source.position)
        nodes += [arg for arg in later if arg not in nodes]
    return False


def is_computable(value: Value, at: Value) -> bool:
    """Whether `Builder.tensor` can give `value` just before `at`."""
    pending = [value]
    for current in pending:
        if not current.is_available(at):
            if current.body is None or len(pending) > _FARTHEST:
                return False
            pending += [read.tensor for read in tm.reads(current.body) if read.tensor not in pending]
    return True


def stacked(reads: Sequence[Term], axis: Axis) -> Term | None:
    """One read over `axis` that gives `reads` in turn, if they step evenly through one value."""
    if any(read.op != "read" or read.args or read.tensor is not reads[0].tensor for read in reads):
        return None
    steps = [ix.simplify(b - a) for a, b in zip(reads[0].indices, reads[1].indices, strict=True)]
    if not ix.is_static(*steps):
        return None
    whole = reads[0].tensor[
        tuple(start + step * axis for start, step in zip(reads[0].indices, steps, strict=True))
    ]
    return whole if all(tm.substitute(whole, {axis: at}) is read for at, read in enumerate(reads)) else None
