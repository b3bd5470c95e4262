"""The search for a user's pattern in a graph, and the code that each match becomes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fusion_backend import listening
from fusion_backend.matching.builder import Builder
from fusion_backend.matching.by_example.formula import Formula
from fusion_backend.matching.by_example.nearest import nearest
from fusion_backend.matching.by_example.overwriting import is_spare
from fusion_backend.matching.by_example.replacement import call_replacement
from fusion_backend.matching.by_example.unify import Argument, Attempt, Fit, Proof, fakes_of
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.match import Match, Miss
from fusion_backend.matching.symbolic import Generaliser


@dataclass(frozen=True)
class FormulaSearch:
    formulas: Sequence[Formula]  # the variants of one pattern
    replacement: Callable[..., Any]
    when: Callable[..., bool | str] | None

    def __call__(self, graph: Graph) -> Iterator[Match | Miss]:
        graph = graph.with_opaque_calls()
        generalise = Generaliser[Proof](graph)
        found: list[Match | Miss] = []
        proofs: list[Proof] = []
        claimed: set[Value] = set()
        attempts = [Attempt(formula, claimed) for formula in self.formulas]
        for root in reversed(list(graph.assuming_static(but=()))):
            if root in claimed or (root.is_view and not root.is_slice):
                continue
            if proof := next(filter(None, (attempt.at(root) for attempt in attempts)), None):
                claimed |= {*proof.inside, *proof.results}
                proofs.append(generalise(proof, proof.again))
                found.append(self._judge(proofs[-1], proofs))
            elif failure := next(filter(None, (attempt.failure for attempt in attempts)), None):
                claimed |= failure[0]
                found.append(Miss(root, failure[1]))
        if not found and listening.open_reports():  # Only a report is worth the time.
            found += filter(None, [nearest(self.formulas[0], graph)])
        return reversed(found)

    def _judge(self, proof: Proof, proofs: Sequence[Proof]) -> Match | Miss:
        """`proofs` has all of this search's by the time that a match is built."""
        arguments, results, first = proof.arguments, proof.results, proof.first
        verdict = True if self.when is None else self.when(*fakes_of(arguments))
        if isinstance(verdict, str) or not verdict:
            reason = verdict if isinstance(verdict, str) else ""
            return Miss(first, reason or "the pattern's `when` condition is false here.")

        def build(builder: Builder) -> dict[Value, Any]:
            builder.set_grad_enabled(any(value.fake.requires_grad for value in results))
            later = [
                value for other in proofs if other.first.position > first.position for value in other.inputs
            ]
            spare = [
                is_spare(value, first, results, [*proof.inputs[:at], *proof.inputs[at + 1 :], *later])
                for at, value in enumerate(proof.inputs)
            ]
            given = [a.view(builder.value(a.value)) if isinstance(a, Argument) else a for a in arguments]
            outputs = call_replacement(builder, proof.formula, self.replacement, given, spare)
            return {value: _fitted(builder, value, outputs[at], fit) for value, (at, fit) in results.items()}

        return Match(first, build)


def _fitted(builder: Builder, value: Value, result: Any, fit: Fit) -> Any:
    if fit.reshapes:
        return builder.shaped_like(value, result, fit.order)
    return result if fit.order == tuple(sorted(fit.order)) else result.permute(fit.order)
