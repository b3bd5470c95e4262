"""Whether new code may overwrite a tensor of the user's graph."""

from __future__ import annotations

import math
from collections.abc import Collection

from torch import fx

from fusion_backend._torch import fake_tensors
from fusion_backend.matching import prefilter
from fusion_backend.matching.graph import Value
from fusion_backend.matching.trace import may_overlap_itself, tensors_of


def is_spare(value: Value, at: Value, replaced: Collection[Value], still_read: Collection[Value]) -> bool:
    """Whether nothing could see a write to `value` just before `at`, once the `replaced` values are gone.

    `still_read` has the values that new code reads from there on.
    """
    trace, memory = value.graph.trace, fake_tensors.storage(value.fake)
    if trace.is_input(value.node) or not trace.trusts(value.node) or may_overlap_itself(value.fake):
        return False
    if any(fake_tensors.storage(other.fake) == memory for other in still_read):
        return False
    aliases = trace.aliases(value.node)
    users = [user for alias in aliases for user in trace.consumers(alias)]
    if any(tensor.requires_grad for node in (*aliases, *users, at.node) for tensor in tensors_of(node)):
        return False  # The backward pass may read it.
    if any(_stream(user) != _stream(at.node) for user in users):
        return False  # It may still be running.
    gone = {own.node for own in replaced}
    later = (user for user in users if trace.position[user] >= at.position)
    after = prefilter.nearby(later, lambda node: () if node in gone else trace.consumers(node), math.inf)
    return all(node in gone or trace.is_pure(node) for node in after)


def _stream(node: fx.Node) -> object:
    return node.meta.get("custom", {}).get("stream")
