"""Products of a few rows that share an input, with the norm before them and the code after them.

Each takes as long as its weight takes to read. What a group saves is the launches around them, and the time in which
no weight is being read. It is for inference, and under batch invariance nothing fuses.
"""

from __future__ import annotations

from collections.abc import Iterator

from torch import fx

from fusion_backend.matching.graph import Graph
from fusion_backend.patterns.projection.linears import Linears
from fusion_backend.patterns.projection.search import GroupSearch
from fusion_backend.registry import register_search
from fusion_backend.skeleton import Match

NAME = "projection"


# It runs last, because its holes would take code from attention and the head.
# A group on DTensors would span their communication.
@register_search(NAME, priority=-1002, replaceable=True, dtensors=False)
def find_projections(graph: Graph) -> Iterator[Match]:
    return GroupSearch(Linears(graph)).matches()


def quantised_projections(graph: Graph) -> set[fx.Node]:
    """The products with a quantised weight that `find_projections` will fuse."""
    return set() if NAME in graph.options.disable else Linears(graph).quantised()
