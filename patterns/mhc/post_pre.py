"""Joins a post step with the pre step that it feeds."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fusion_backend.ir import algebra
from fusion_backend.lowerings.mhc.post import MhcPost
from fusion_backend.lowerings.mhc.pre import MhcPostPre, MhcPre
from fusion_backend.matching import inlining
from fusion_backend.matching.builder import Builder
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.match import Match
from fusion_backend.patterns.mhc import shifted


def find_post_then_pre(graph: Graph) -> Iterator[Match]:
    posts = {results[0]: (op, inputs) for op, inputs, results in graph.calls(MhcPost) if results}
    for pre, (residual, *parameters), results in graph.calls(MhcPre):
        element = algebra.peel(residual[residual.axes], through=lambda cast: False)
        if element.tensor in posts and algebra.is_reshape(element, residual):
            post, inputs = posts.pop(element.tensor)
            fused = MhcPostPre.of(post, pre)
            # A mix needs the post step's very streams. Without one, any view of the same elements will do.
            has_same_tokens = pre.inputs[0].shape[0] == post.shape[0]
            fits = pre.inputs[0] == post.outputs[0] or (pre.mix is None and has_same_tokens)
            fits &= not (post.around or pre.operands.per_stream)
            if fits and all(inlining.is_computable(value, element.tensor) for value in parameters):
                yield _joined(fused, inputs, parameters, element.tensor, results)


def _joined(
    op: MhcPostPre, inputs: list[Value], parameters: list[Value], residual: Value, results: dict[int, Value]
) -> Match:
    # Training leaves a shifted mix to Inductor. So does batch invariance, where inference must give training's bits.
    may_take_mix = not (op.pre.mix or op.pre.trains or op.pre.batch_invariant)
    mix = shifted.mix_of(residual) if may_take_mix else None

    def build(builder: Builder) -> dict[Value, Any]:
        tensors = [*map(builder.value, inputs), *(builder.tensor(p[p.axes], p.axes) for p in parameters)]
        outputs = mix.added_to(op)(*tensors, builder.tensor(mix.weight, mix.axes)) if mix else op(*tensors)
        replaced = {residual: outputs[0]} | {value: outputs[1 + at] for at, value in results.items()}
        return replaced | ({mix.value: builder.shaped_like(mix.value, outputs[-1])} if mix else {})

    return Match(residual, build)
