"""Linear attention and state-space layers.

Dynamo would unroll their loops, so a function is taken before it is traced (`taking`), and identified by what it
computes (`identifying`). Its holes and one plain recurrence go into the graph, where the search then finds it
(`plain`). A decode step has no loop, and is found in the graph as it is (`steps`).
"""

from __future__ import annotations

from collections.abc import Iterator

from fusion_backend._torch.taking import note_on
from fusion_backend.matching.graph import Graph
from fusion_backend.matching.match import Match, Miss
from fusion_backend.patterns.recurrence import plain, shapes, steps, taking
from fusion_backend.registry import register_search, register_take

NAME = "recurrence"


@register_search(NAME, priority=-2, replaceable=True)  # after the convolution that feeds it
def search(graph: Graph) -> Iterator[Match | Miss]:
    yield from plain.find_calls(graph)
    notes = [(node, note[1]) for node in graph.trace.nodes if (note := note_on(node)) and note[0] == NAME]
    refused = [Miss(graph.value(node), reason) for node, reason in notes]
    unrolled = list(shapes.find_unrolled(graph))
    yield from refused or unrolled  # A function that was refused has the decorator already.
    if not unrolled:  # A loop's first step is not worth a kernel of its own.
        yield from steps.find_steps(graph)


register_take(NAME, taking.take)
