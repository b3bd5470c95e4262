"""Finds a formula at one value of a graph: propose its arguments cheaply, then prove that the results are equal.

The proof traces the formula again on the proposed arguments, at their real shapes and dtypes, and
compares canonical forms. So one registration covers every shape, and a lookalike cannot pass.
"""

from __future__ import annotations

import functools
import itertools
import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fusion_backend._torch import fake_tensors, pytree
from fusion_backend.ir import algebra, pieces
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.term import Term
from fusion_backend.matching import limits
from fusion_backend.matching.by_example import ranges
from fusion_backend.matching.by_example.canonical import canonical
from fusion_backend.matching.by_example.cuts import Cuts, TooMany, in_order
from fusion_backend.matching.by_example.formula import Formula
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.lifting.array import MOVES, Array

log = logging.getLogger(__name__)

_MOST_ORDERS = 24
# Values that are tried, and taken, as a further result with arguments of its own.
_NEAREST, _MOST_PARTNERS = 128, 4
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
    joined: int = 0  # so many dimensions are flattened into the first

    @property
    def array(self) -> Array:
        value, flip, leading = self.value, self._flip, self.value.shape[: self.joined + 1]
        if self.joined:
            shape = (ix.numel(leading), *value.shape[len(leading) :])
            return Array(
                shape, value.dtype, lambda at: tm.read(value, [*ix.unflatten(at[0], leading), *at[1:]])
            )
        return Array(tuple(flip(value.shape)), value.dtype, lambda at: tm.read(value, flip(at)))

    def view(self, tensor: Any) -> Any:
        """The argument, from a tensor or a proxy that stands for `value`."""
        if self.joined:
            return tensor.flatten(0, self.joined)
        return tensor.transpose(-1, -2) if self.transposed else tensor

    def _flip(self, items: Sequence[Any]) -> Sequence[Any]:
        return [*items[:-2], items[-1], items[-2]] if self.transposed else items


@dataclass(frozen=True)
class Fit:
    """How a result becomes a value: with its dimensions in `order` or, if `reshapes`, as the value's in `order`."""

    order: tuple[int, ...]
    reshapes: bool = False

    @staticmethod
    def candidates(value: Value, result: Array, reshapes: bool) -> Iterator[Fit]:
        """Another order needs a view of the value to undo it."""
        most = _MOST_ORDERS if any(user.operations & MOVES for user in value.users) else 1
        orders = list(itertools.islice(itertools.permutations(range(len(value.shape))), most))
        for order in orders if len(value.shape) == result.rank else ():
            is_undone = order == orders[0] or any(user.is_view for user in value.users)
            if is_undone and value.shape == tuple(result.shape[dim] for dim in order):
                yield Fit(order)
        for order in orders if reshapes and ix.numel(value.shape) == ix.numel(result.shape) else ():
            yield Fit(order, True)

    def element(self, value: Value, result: Array) -> Term:
        """The result's element at the value's axes."""
        if not self.reshapes:
            return result([value.axes[self.order.index(dim)] for dim in sorted(self.order)])
        axes, shape = ([own[dim] for dim in self.order] for own in (value.axes, value.shape))
        return result(ix.reshape(axes, shape, result.shape))


@dataclass(frozen=True)
class Proof:
    """`formula(*arguments)` gives `results`: each value, with the result's place and how it becomes the value."""

    formula: Formula
    arguments: list[Any]
    inside: frozenset[Value]
    results: dict[Value, tuple[int, Fit]]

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
            replace(a, value=moved(a.value)) if isinstance(a, Argument) else a for a in self.arguments
        ]
        root, (_, fit) = next(iter(self.results.items()))
        other = Attempt(self.formula).prove(
            moved(root), arguments, frozenset(map(moved, self.inside)), fit.reshapes
        )
        return other if other and len(other.results) == len(self.results) else None


class Attempt:
    """The search for one formula in one graph."""

    def __init__(self, formula: Formula, claimed: Collection[Value] = ()) -> None:
        self.formula, self._claimed = formula, claimed
        # The last root's region, and why it is a miss.
        self.failure: tuple[frozenset[Value], str] | None = None
        self._cuts = [Cuts(anchor) for anchor in formula.anchors]
        self._further = functools.cache(lambda which, root: list(self._cuts[which].ending_in(root)))
        self._misfits: set[Any] = set()  # signatures for which it fails, or gives another shape

    def at(self, root: Value) -> Proof | None:
        self.failure = None
        try:
            for tried, (arguments, inside, reshapes) in enumerate(self._proposals(root)):
                if tried == limits.MOST_PROOFS:
                    raise TooMany(inside)
                if proof := self.prove(root, arguments, inside, reshapes):
                    return proof
        except TooMany as limit:
            self.failure = self.failure or (limit.region, _GAVE_UP)
        return None

    def _proposals(self, root: Value) -> Iterator[tuple[list[Any], frozenset[Value], bool]]:
        """The tensors as they are come first. Then some are transposed; then they, or the result, are reshaped."""
        whole = (
            found
            for values, inside in self._cuts[0].ending_in(root)
            for found in self._with_the_rest(
                1, root, dict(zip(self._cuts[0].anchor.tensors, values, strict=True)), inside
            )
        )
        for way, own in zip(("plain", "transposed", "reshaped"), itertools.tee(whole, 3), strict=True):
            for values, inside in own:
                for arguments in self._completions(values, inside, way):
                    if _signature(root, arguments, way == "reshaped") not in self._misfits:
                        yield arguments, inside, way == "reshaped"

    def _with_the_rest(
        self, which: int, root: Value, known: dict[int, Value], inside: frozenset[Value]
    ) -> Iterator[tuple[list[Value], frozenset[Value]]]:
        """Adds the tensors that only the anchors from `which` on read. They must agree on those that they share."""
        if which == len(self._cuts):
            yield [known[at] for at in self.formula.tensors], inside
            return
        cuts = self._cuts[which]
        near = (value for value in root.graph if abs(value.position - root.position) <= _NEAREST)
        free = (value for value in near if not (value in inside or value in self._claimed or value.is_view))
        found = (
            (own, region)
            for value in sorted(
                free, key=lambda v: (v.position > root.position, abs(v.position - root.position))
            )
            for values, region in self._further(which, value)
            if (own := dict(zip(cuts.anchor.tensors, values, strict=True)))
            and all(cuts.identity(own[at]) == cuts.identity(known[at]) for at in own.keys() & known.keys())
        )
        for own, region in itertools.islice(found, _MOST_PARTNERS):
            yield from self._with_the_rest(which + 1, root, own | known, inside | region)

    def _tensors(self, values: Sequence[Value], way: str) -> list[list[Argument]]:
        formula, plain = self.formula, [*map(Argument, values)]
        if way == "transposed":
            forms = [
                [False, True] if formula.has_sum and len(value.shape) > 1 else [False] for value in values
            ]
            return [[*map(Argument, values, flips)] for flips in itertools.product(*forms) if any(flips)]
        ranks = [formula.examples[at].dim() for at in formula.tensors]
        joined = [
            Argument(v, joined=max(len(v.shape) - rank, 0) * bool(rank))
            for v, rank in zip(values, ranks, strict=True)
        ]
        return [plain, joined] if way == "reshaped" and joined != plain else [plain]

    def _completions(
        self, values: Sequence[Value], inside: frozenset[Value], way: str
    ) -> Iterator[list[Any]]:
        """All the arguments: the tensors, and numbers that the region might stand for."""
        formula, tensors = self.formula, self._tensors(values, way)
        trace = values[0].graph.trace
        recordings = filter(None, (trace.recording(value.maker) for value in in_order(inside)))
        calls = [call for recording in recordings for call in recording.calls]
        whole = [n for call in calls for n in pytree.tree_leaves(call.arguments) if type(n) is int]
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
            for own, numbers in itertools.product(tensors, itertools.product(*choices)):
                chosen: dict[int, Any] = dict(zip(formula.tensors, own, strict=True))
                chosen |= dict(zip(formula.numbers, numbers, strict=True))
                yield [chosen.get(at, example) for at, example in enumerate(formula.examples)]

    def prove(
        self, root: Value, arguments: list[Any], inside: frozenset[Value], reshapes: bool
    ) -> Proof | None:
        """The values that equal results of the formula, if `root` does."""
        graph, modes = root.graph, root.graph.trace.modes[root.node]
        tensors = [argument for argument in arguments if isinstance(argument, Argument)]
        fakes = fakes_of(arguments)
        known = {
            id(fake): a.array for a, fake in zip(arguments, fakes, strict=True) if isinstance(a, Argument)
        }
        try:
            with fake_tensors.without_guards(root.fake):
                results = self.formula.trace(fakes, known, graph.size, modes)
        except Exception as error:  # The formula does not accept these shapes or numbers.
            log.debug("%s does not trace at %s: %s", self.formula.name, root, error)
            results = []
        main = self.formula.anchors[0].index
        has_sizes = bool(results) and Counter(results[main].shape) == Counter(root.shape)
        may_reshape = bool(results) and ix.numel(results[main].shape) == ix.numel(root.shape)
        is_new = not has_sizes or any(a.joined for a in tensors)  # Else it has been tried without reshaping.
        if not (may_reshape and is_new if reshapes else has_sizes):
            self._misfits.add(_signature(root, arguments, reshapes))
            return None
        sources = {r.tensor for a in tensors for r in tm.reads(algebra.peel(a.value[a.value.axes]))}
        opens = inside | {user for value in (*inside, *(a.value for a in tensors)) for user in value.users}

        def expand(result: Value, term: Term) -> Term | None:
            if term.op == "detach" and not result.fake.requires_grad:
                return term.args[0]
            if not isinstance(term.tensor, Value) or term.tensor in sources:
                return None
            peeled = algebra.peel(term)
            return peeled if peeled is not term else algebra.opened(term) if term.tensor in opens else None

        def fit_of(value: Value, result: Array, reshapes: bool) -> Fit | None:
            if value.dtype != result.dtype or (value.is_view and not value.is_slice) or value.body is None:
                return None
            for fit in Fit.candidates(value, result, reshapes):
                both = algebra.inline(
                    [value.body, fit.element(value, result)], functools.partial(expand, value)
                )
                if _are_equal(both, value):
                    return fit
            return None

        def expand_stored(result: Value, term: Term) -> Term | None:
            return (inner := expand(result, term)) and ranges.stored(inner, term.dtype)

        if (fit := fit_of(root, results[main], reshapes)) is None:
            return None
        # This trace guards what the formula assumes of the sizes.
        stored = self.formula.trace(fakes, known, graph.size, modes, stored=True)
        found = {root: (main, fit)}
        for at, result in enumerate(results):
            for value in in_order(opens.difference(found, sources)) if at != main else ():
                if (fit := fit_of(value, result, True)) is not None:
                    if all(a.value.is_available(value) for a in tensors):
                        found[value] = at, fit
                    break
        if not {anchor.index for anchor in self.formula.anchors} <= {at for at, _ in found.values()}:
            return None
        for value, (at, fit) in found.items():
            both = [ranges.stored(value.body, value.dtype), fit.element(value, stored[at])]  # type: ignore[arg-type]
            cases = _cases(algebra.inline(both, functools.partial(expand_stored, value)), value)
            if not all(ranges.keeps_range(theirs, ours, value.fake.requires_grad) for theirs, ours in cases):
                self.failure = inside, _OUT_OF_RANGE
                return None
        return Proof(self.formula, arguments, inside, found)


def _are_equal(both: Sequence[Term], value: Value) -> bool:
    """As wholes, or piece by piece where a `cat` or assignments to slices have joined them."""
    trains = value.fake.requires_grad

    def agree(pair: Sequence[Term]) -> bool:
        return canonical(pair[0], trains) is canonical(pair[1], trains)

    return agree(both) or all(map(agree, _cases(both, value)))


def _cases(both: Sequence[Term], value: Value) -> Iterable[Sequence[Term]]:
    """The two terms on each piece of `value`."""
    if not any(part.op == "where" for part in tm.walk(both)):
        return [both]
    return pieces.cases(both, [axis for axis in value.axes if isinstance(axis, ix.Axis)])


def _signature(root: Value, arguments: Sequence[Any], reshapes: bool) -> Any:
    """All that decides whether the formula, on `arguments`, gives a result of `root`'s sizes."""
    given = ((a.array.shape, a.value.dtype) if isinstance(a, Argument) else repr(a) for a in arguments)
    return reshapes, root.shape, root.graph.trace.modes[root.node], *given


def fakes_of(arguments: Sequence[Any]) -> list[Any]:
    return [fake_tensors.distinct(a.value.fake, a.view) if isinstance(a, Argument) else a for a in arguments]
