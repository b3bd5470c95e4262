"""Finds a formula in a graph: propose its arguments cheaply, then prove that the results are equal.

The proof traces the formula again on the proposed arguments, at their real shapes and dtypes, and
compares canonical forms. So one registration covers every shape, and a lookalike cannot pass.
"""

from __future__ import annotations

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fusion_backend._torch import dynamo
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.term import Term
from fusion_backend.matching import algebra, limits
from fusion_backend.matching.builder import Builder
from fusion_backend.matching.by_example import ranges
from fusion_backend.matching.by_example.canonical import canonical
from fusion_backend.matching.by_example.cuts import Cuts, TooMany, in_order
from fusion_backend.matching.by_example.formula import Formula
from fusion_backend.matching.by_example.overwriting import is_spare
from fusion_backend.matching.by_example.replacement import call_replacement
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.lifting.array import Array
from fusion_backend.matching.match import Match, Miss
from fusion_backend.matching.symbolic import Generaliser

log = logging.getLogger(__name__)

_MOST_ORDERS = 24
_GAVE_UP = (
    "the search for its arguments reached its limit here. Give the pattern fewer arguments, or fewer numbers "
    "to capture, to fuse."
)
_OUT_OF_RANGE = (
    "the pattern may overflow or flush to zero where this code does not. Give it the same upcasts, and multiply "
    "in the same order, to fuse."
)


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
class Proof:
    """`formula(*arguments)` gives `results`: each value, with the result's place and the order of its dimensions."""

    formula: Formula
    arguments: list[Any]
    inside: frozenset[Value]
    results: dict[Value, tuple[int, tuple[int, ...]]]

    @property
    def inputs(self) -> list[Value]:
        return [argument.value for argument in self.arguments if isinstance(argument, Argument)]

    @property
    def first(self) -> Value:
        """The result before which the replacement goes."""
        return min(self.results, key=lambda value: value.position)

    def again(self, graph: Graph) -> Proof | None:
        """The same with more symbolic sizes."""

        def moved(value: Value) -> Value:
            return graph.at_version(value.node, value.version)

        arguments = [
            Argument(moved(a.value), a.transposed) if isinstance(a, Argument) else a for a in self.arguments
        ]
        root = moved(next(iter(self.results)))
        other = _Attempt(self.formula).prove(root, arguments, frozenset(map(moved, self.inside)))
        return other if other and len(other.results) == len(self.results) else None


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
        attempts = [_Attempt(formula) for formula in self.formulas]
        for root in reversed(list(graph.assuming_static(but=()))):
            if root in claimed or root.is_view:
                continue
            if proof := next(filter(None, (attempt.at(root) for attempt in attempts)), None):
                claimed |= {*proof.inside, *proof.results}
                proofs.append(generalise(proof, proof.again))
                found.append(self._judge(proofs[-1], proofs))
            elif failure := next(filter(None, (attempt.failure for attempt in attempts)), None):
                claimed |= failure[0]
                found.append(Miss(root, failure[1]))
        return reversed(found)

    def _judge(self, proof: Proof, proofs: Sequence[Proof]) -> Match | Miss:
        """`proofs` has all of this search's by the time that a match is built."""
        arguments, results, first = proof.arguments, proof.results, proof.first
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
            later = [
                value for other in proofs if other.first.position > first.position for value in other.inputs
            ]
            spare = [
                is_spare(value, first, results, [*proof.inputs[:at], *proof.inputs[at + 1 :], *later])
                for at, value in enumerate(proof.inputs)
            ]
            outputs = call_replacement(
                builder, proof.formula, self.replacement, [*map(given, arguments)], spare
            )
            return {value: _permuted(outputs[at], order) for value, (at, order) in results.items()}

        return Match(first, build)


class _Attempt:
    """The search for one formula in one graph."""

    def __init__(self, formula: Formula) -> None:
        self.formula = formula
        self.failure: tuple[frozenset[Value], str] | None = (
            None  # the last root's region, and why it is a miss
        )
        self._cuts = Cuts(formula)
        self._misfits: set[Any] = set()  # signatures for which it fails, or gives another shape

    def at(self, root: Value) -> Proof | None:
        self.failure = None
        try:
            for tried, (arguments, inside) in enumerate(self._proposals(root)):
                if tried == limits.MOST_PROOFS:
                    raise TooMany(inside)
                if proof := self.prove(root, arguments, inside):
                    return proof
        except TooMany as limit:
            self.failure = self.failure or (limit.region, _GAVE_UP)
        return None

    def _proposals(self, root: Value) -> Iterator[tuple[list[Any], frozenset[Value]]]:
        """Those with no transposed argument come first."""
        cuts = itertools.tee(self._cuts.ending_in(root))
        for transposes, own in zip((False, True), cuts, strict=True):
            for values, inside in own:
                for arguments in self._completions(values, inside, transposes):
                    if _signature(root, arguments) not in self._misfits:
                        yield arguments, inside

    def _completions(
        self, values: Sequence[Value], inside: frozenset[Value], transposes: bool
    ) -> Iterator[list[Any]]:
        """All the arguments: the tensors, some transposed or none, and numbers that the region might stand for."""
        formula = self.formula
        forms = [[False, True] if formula.has_sum and len(value.shape) > 1 else [False] for value in values]
        flipped = [flips for flips in itertools.product(*forms) if any(flips) == transposes]
        trace = values[0].graph.trace
        calls = [
            call
            for value in in_order(inside)
            if (recording := trace.recording(value.maker))
            for call in recording.calls
        ]
        whole = [n for call in calls for n in dynamo.leaves(call.arguments) if type(n) is int]
        written = [t.detail for value in in_order(inside) for t in tm.walk([value.body]) if t.op == "const"]  # type: ignore[list-item]
        derived = [*written, *(1 / n for n in written if n), *(-n for n in written), 1.0, 0.0]
        for floats in (written, derived) if formula.numbers else [[]]:
            choices = [
                dict.fromkeys(
                    [*map(float, floats), formula.examples[at]]
                    if type(formula.examples[at]) is float
                    else [*whole, formula.examples[at], *floats]
                )
                for at in formula.numbers
            ]
            for flips, numbers in itertools.product(flipped, itertools.product(*choices)):
                chosen: dict[int, Any] = dict(zip(formula.tensors, map(Argument, values, flips), strict=True))
                chosen |= dict(zip(formula.numbers, numbers, strict=True))
                yield [chosen.get(at, example) for at, example in enumerate(formula.examples)]

    def prove(self, root: Value, arguments: list[Any], inside: frozenset[Value]) -> Proof | None:
        """The values that equal results of the formula, if `root` does."""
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
            results = []
        if not results or Counter(results[self.formula.main].shape) != Counter(root.shape):
            self._misfits.add(_signature(root, arguments))
            return None
        sources = {r.tensor for a in tensors for r in tm.reads(algebra.peel(a.value[a.value.axes]))}
        opens = inside | {user for value in (*inside, *(a.value for a in tensors)) for user in value.users}

        def expand(term: Term) -> Term | None:
            if term.op == "detach" and not root.fake.requires_grad:
                return term.args[0]
            if not isinstance(term.tensor, Value) or term.tensor in sources:
                return None
            peeled = algebra.peel(term)
            return peeled if peeled is not term else algebra.opened(term) if term.tensor in opens else None

        def order_in(value: Value, result: Array) -> tuple[int, ...] | None:
            """The order of `result`'s dimensions in which it equals `value`. Another needs a view to undo it."""
            if (
                value.dtype != result.dtype
                or len(value.shape) != result.rank
                or value.is_view
                or value.body is None
            ):
                return None
            orders = _MOST_ORDERS if any(user.is_view for user in value.users) else 1
            for order in itertools.islice(itertools.permutations(range(result.rank)), orders):
                if value.shape == tuple(result.shape[dim] for dim in order):
                    element = result([value.axes[order.index(dim)] for dim in sorted(order)])
                    theirs, ours = algebra.inline([value.body, element], expand)
                    if canonical(theirs, value.fake.requires_grad) is canonical(
                        ours, value.fake.requires_grad
                    ):
                        return order
            return None

        def expand_stored(term: Term) -> Term | None:
            return (inner := expand(term)) and ranges.stored(inner, term.dtype)

        if (order := order_in(root, results[self.formula.main])) is None:
            return None
        # This trace guards what the formula assumes of the sizes.
        stored = self.formula.trace(fakes, known, graph.size, modes, stored=True)
        found = {root: (self.formula.main, order)}
        for at, result in enumerate(results):
            for value in in_order(opens.difference(found, sources)) if at != self.formula.main else ():
                if (order := order_in(value, result)) is not None:
                    if all(a.value.is_available(value) for a in tensors):
                        found[value] = at, order
                    break
        for value, (at, _) in found.items():
            both = [ranges.stored(value.body, value.dtype), stored[at](ix.axes_for(stored[at].shape))]  # type: ignore[arg-type]
            original, rewritten = algebra.inline(both, expand_stored)
            if not ranges.keeps_range(original, rewritten, value.fake.requires_grad):
                self.failure = inside, _OUT_OF_RANGE
                return None
        return Proof(self.formula, arguments, inside, found)


def _signature(root: Value, arguments: Sequence[Any]) -> Any:
    """All that decides whether the formula, on `arguments`, gives a result of `root`'s sizes."""
    given = ((a.array.shape, a.value.dtype) if isinstance(a, Argument) else repr(a) for a in arguments)
    return root.shape, root.graph.trace.modes[root.node], *given


def _permuted(tensor: Any, order: tuple[int, ...]) -> Any:
    return tensor if order == tuple(sorted(order)) else tensor.permute(order)


def _fakes(arguments: Sequence[Any]) -> list[Any]:
    return [dynamo.distinct(a.value.fake, a.transposed) if isinstance(a, Argument) else a for a in arguments]
