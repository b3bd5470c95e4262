"""Routed experts, from the tokens to their weighted sum. The router stays the user's.

`candidates` finds two products that one routing chains. `pairs` writes the code around them out for one pair of a
token and a choice, which takes away any sort. `routing` says what an id outside the experts does, `skeleton` binds
the products, and `fusing` makes the op.
"""

from __future__ import annotations

from collections.abc import Iterator

from torch import fx

from fusion_backend.matching.graph import Graph
from fusion_backend.patterns.experts import candidates, fusing, misses
from fusion_backend.registry import register_search
from fusion_backend.skeleton import Match, Miss

NAME = "experts"


# After users' patterns. The search for contractions comes earlier, and leaves `calls_of_experts` alone.
@register_search(NAME, priority=-1, replaceable=True)
def find_experts(graph: Graph) -> Iterator[Match | Miss]:
    for found in fusing.blocks(graph, candidates.chains(graph)):
        yield found if isinstance(found, Miss) else Match(found.end, found.build)
    yield from misses.other_spellings(graph)


def calls_of_experts(graph: Graph) -> set[fx.Node]:
    """The calls that `find_experts` will fuse."""
    found = () if NAME in graph.options.disable else fusing.blocks(graph, candidates.chains(graph))
    return {node for block in found if not isinstance(block, Miss) for node in block.nodes}
