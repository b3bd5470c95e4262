"""Whether new code may overwrite a tensor of the user's graph."""

from __future__ import annotations

from collections.abc import Collection

from torch import fx

from fusion_backend._torch import dynamo
from fusion_backend.matching.graph import Value
from fusion_backend.matching.trace import may_overlap_itself, tensors_of


def is_spare(value: Value, at: Value, replaced: Collection[Value], still_read: Collection[Value]) -> bool:
    """Whether nothing could see a write to `value` just before `at`, once the `replaced` values are gone.

    `still_read` has the values that new code reads from there on.
    """
    trace, memory = value.graph.trace, dynamo.storage(value.fake)
    if trace.is_input(value.node) or not trace.trusts(value.node) or may_overlap_itself(value.fake):
        return False
    if any(dynamo.storage(other.fake) == memory for other in still_read):
        return False
    aliases = trace.aliases(value.node)
    users = [user for alias in aliases for user in trace.consumers(alias)]
    if any(tensor.requires_grad for node in (*aliases, *users, at.node) for tensor in tensors_of(node)):
        return False  # The backward pass may read it.
    if any(_stream(user) != _stream(at.node) for user in users):
        return False  # It may still be running.
    pending = [user for user in users if trace.position[user] >= at.position]
    gone = {own.node for own in replaced}
    while pending:
        if (node := pending.pop()) not in gone:
            if not trace.is_pure(node):
                return False
            gone.add(node)
            pending += trace.consumers(node)
    return True


def _stream(node: fx.Node) -> object:
    return node.meta.get("custom", {}).get("stream")
