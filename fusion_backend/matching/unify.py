"""Finds a formula in a graph: propose its arguments cheaply, then prove that the results are equal.

The proof traces the formula again on the proposed arguments, at their real shapes and dtypes, and
compares canonical forms. So one registration covers every shape, and a lookalike cannot pass.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fusion_backend._torch import dynamo
from fusion_backend.ir import term as tm
from fusion_backend.ir.term import Term
from fusion_backend.matching import algebra, fingerprint
from fusion_backend.matching.array import Array
from fusion_backend.matching.builder import Builder
from fusion_backend.matching.canonical import canonical
from fusion_backend.matching.formula import Formula
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.match import Match, Miss
from fusion_backend.matching.replacement import call_replacement

log = logging.getLogger(__name__)

_MOST_CUTS = 512  # sets of candidate arguments per result
_MOST_PROOFS = 600  # traces of the formula per result


@dataclass(frozen=True)
class Argument:
    value: Value
    transposed: bool = False

    @property
    def array(self) -> Array:
        value, flip = self.value, self._flip
        return Array(tuple(flip(value.shape)), value.dtype, lambda at: tm.read(value, flip(at)))

    def _flip(self, items: Sequence[Any]) -> Sequence[Any]:
        return [*items[:-2], items[-1], items[-2]] if self.transposed else items


@dataclass(frozen=True)
class FormulaSearch:
    formula: Formula
    replacement: Callable[..., Any]
    when: Callable[..., bool | str] | None

    def __call__(self, graph: Graph) -> Iterator[Match | Miss]:
        found: list[Match | Miss] = []
        claimed: set[Value] = set()
        for root in reversed(list(graph.with_opaque_calls())):
            if root in claimed or root.is_view or root.body is None or root.body.op == "read":
                continue
            for arguments, inside in itertools.islice(self._proposals(root), _MOST_PROOFS):
                if results := self._prove(root, arguments, inside):
                    claimed |= inside
                    found.append(self._judge(arguments, results))
                    break
        return reversed(found)

    def _proposals(self, root: Value) -> Iterator[tuple[list[Any], frozenset[Value]]]:
        formula = self.formula
        for inside, cut in self._cuts(root):
            prints: dict[Value, int | None] = {value: hash((at, 7)) % 2**60 for value, at in cut.items()}
            for value in sorted(inside, key=lambda value: value.position):
                prints[value] = fingerprint.fingerprint(value.body, lambda read: prints[read.tensor])  # type: ignore[arg-type]  # noqa: B023
            distinct = list({at: value for value, at in cut.items()}.values())
            for values in itertools.product(distinct, repeat=len(formula.tensors)):
                given = {
                    parameter: prints[value]
                    for parameter, value in zip(formula.parameters, values, strict=True)
                }
                if len(set(values)) == len(distinct) and prints[root] == fingerprint.fingerprint(
                    formula.terms[formula.main],
                    lambda read: given[read.tensor],  # noqa: B023
                ):
                    yield from ((arguments, inside) for arguments in self._completions(values, inside))

    def _cuts(self, root: Value) -> list[tuple[frozenset[Value], dict[Value, int]]]:
        """Regions that end in `root` and use the formula's functions, largest first.

        Each comes with the values that it reads, numbered so that equal ones share a number.
        """
        formula = self.formula
        seen = {frozenset([root]): None}
        queue = [frozenset([root])] if fingerprint.functions(root.body) <= formula.functions else []  # type: ignore[arg-type]
        found = []
        for inside in queue:
            edge = [
                v
                for v in dict.fromkeys(v for value in _ordered(inside) for v in _reads(value))
                if v not in inside
            ]
            numbers: dict[Any, int] = {}
            cut = {
                v: numbers.setdefault((algebra.peel(v[v.axes], lambda cast: False), v.shape), len(numbers))
                for v in edge
            }
            used = set().union(*(fingerprint.functions(value.body) for value in inside))  # type: ignore[arg-type]
            if 0 < len(numbers) <= len(formula.tensors) and used == formula.functions:
                found.append((inside, cut))
            if len(numbers) <= len(formula.tensors) + 3 and len(inside) <= 2 * formula.size + 8:
                for value in edge:
                    larger = inside | {value}
                    fits = value.body is not None and fingerprint.functions(value.body) <= formula.functions
                    if fits and larger not in seen and len(seen) < _MOST_CUTS:
                        seen[larger] = None
                        queue.append(larger)
        return found[::-1]

    def _completions(self, values: Sequence[Value], inside: frozenset[Value]) -> Iterator[list[Any]]:
        """All the arguments: the tensors, perhaps transposed, and numbers that the region might stand for."""
        formula = self.formula
        forms = [[False, True] if formula.has_sum and len(value.shape) > 1 else [False] for value in values]
        trace = values[0].graph.trace
        calls = [
            call
            for value in _ordered(inside)
            if (recording := trace.recording(value.node))
            for call in recording.calls
        ]
        whole = [n for call in calls for n in dynamo.leaves(call.arguments) if type(n) is int]
        written = [t.detail for value in _ordered(inside) for t in tm.walk([value.body]) if t.op == "const"]  # type: ignore[list-item]
        derived = [*written, *(1 / n for n in written if n), *(-n for n in written), 1.0, 0.0]
        for floats in (written, derived) if formula.numbers else [[]]:
            choices = [
                dict.fromkeys(
                    [*map(float, floats)]
                    if type(formula.examples[at]) is float
                    else [*whole, formula.examples[at], *floats]
                )
                for at in formula.numbers
            ]
            for flips, numbers in itertools.product(itertools.product(*forms), itertools.product(*choices)):
                chosen: dict[int, Any] = dict(zip(formula.tensors, map(Argument, values, flips), strict=True))
                chosen |= dict(zip(formula.numbers, numbers, strict=True))
                yield [chosen.get(at, example) for at, example in enumerate(formula.examples)]

    def _prove(self, root: Value, arguments: list[Any], inside: frozenset[Value]) -> dict[Value, int]:
        """The values that equal results of the formula, each with the result's place; none unless `root` does."""
        graph, modes = root.graph, root.graph.trace.modes[root.node]
        tensors = [argument for argument in arguments if isinstance(argument, Argument)]
        fakes = _fakes(arguments)
        known = {
            id(fake): a.array for a, fake in zip(arguments, fakes, strict=True) if isinstance(a, Argument)
        }
        try:
            with dynamo.without_guards(root.fake):
                results = self.formula.trace(fakes, known, graph.size, modes)
        except Exception as error:  # The formula does not accept these shapes or numbers.
            log.debug("%s does not trace at %s: %s", self.formula.name, root, error)
            return {}
        sources = {r.tensor for a in tensors for r in tm.reads(algebra.peel(a.value[a.value.axes]))}
        opens = inside | {user for value in (*inside, *(a.value for a in tensors)) for user in value.users}

        def expand(term: Term) -> Term | None:
            if term.op == "detach" and not root.fake.requires_grad:
                return term.args[0]
            if not isinstance(term.tensor, Value) or term.tensor in sources:
                return None
            peeled = algebra.peel(term)
            return peeled if peeled is not term else algebra.opened(term) if term.tensor in opens else None

        def equals(value: Value, result: Array) -> bool:
            if (
                (value.shape, value.dtype) != (result.shape, result.dtype)
                or value.is_view
                or value.body is None
            ):
                return False
            theirs, ours = algebra.inline([value.body, result(value.axes)], expand)
            return canonical(theirs, value.fake.requires_grad) is canonical(ours, value.fake.requires_grad)

        if not equals(root, results[self.formula.main]):
            return {}
        self.formula.trace(
            fakes, known, graph.size, modes
        )  # Now guard what the formula assumed of the sizes.
        found = {root: self.formula.main}
        for at, result in enumerate(results):
            same = (v for v in _ordered(opens) if v not in found and v not in sources and equals(v, result))
            if (
                at != self.formula.main
                and (value := next(same, None))
                and all(a.value.is_available(value) for a in tensors)
            ):
                found[value] = at
        return found

    def _judge(self, arguments: list[Any], results: dict[Value, int]) -> Match | Miss:
        first = min(results, key=lambda value: value.position)
        verdict = True if self.when is None else self.when(*_fakes(arguments))
        if isinstance(verdict, str) or not verdict:
            return Miss(
                first,
                verdict
                if verdict and isinstance(verdict, str)
                else "the pattern's `when` condition is false here.",
            )

        def build(builder: Builder) -> dict[Value, Any]:
            def given(argument: Any) -> Any:
                if not isinstance(argument, Argument):
                    return argument
                tensor = builder.value(argument.value)
                return tensor.transpose(-1, -2) if argument.transposed else tensor

            builder.set_grad_enabled(any(value.fake.requires_grad for value in results))
            outputs = call_replacement(builder, self.formula, self.replacement, [*map(given, arguments)])
            return {value: outputs[at] for value, at in results.items()}

        return Match(first, build)


def _ordered(values: frozenset[Value]) -> list[Value]:
    return sorted(values, key=lambda value: (value.position, value.version))


def _reads(value: Value) -> list[Value]:
    return [read.tensor for read in tm.reads(value.body)] if value.body else []


def _fakes(arguments: Sequence[Any]) -> list[Any]:
    return [dynamo.distinct(a.value.fake, a.transposed) if isinstance(a, Argument) else a for a in arguments]
