"""A user's pattern function, traced into terms."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusion_backend._torch import aten_calls, eager, fake_tensors, pytree
from fusion_backend._torch.modes import Modes
from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Expr
from fusion_backend.ir.term import Term
from fusion_backend.matching import prefilter
from fusion_backend.matching.by_example import fingerprint, ranges
from fusion_backend.matching.lifting.array import RULES, Array
from fusion_backend.matching.lifting.lift import lift
from fusion_backend.matching.lifting.rules.arithmetic import POWERS

_PLAIN_EXPONENT = 1.375  # one with no form but `pow`
_MOST_FORMS = 64
# These refuse real tensors of mixed dtypes, but may take fake ones. Those left out check fake ones too.
_OF_ONE_DTYPE = prefilter.PRODUCTS - {"einsum", "tensordot", prefilter.SDPA} | {"layer_norm"}


class Formula:
    """A function of tensors and numbers, and what its trace on the example shows."""

    def __init__(
        self, name: str, function: Callable[..., Any], examples: Sequence[Any], labels: Sequence[str]
    ) -> None:
        self.name, self.function, self.examples, self._labels = name, function, examples, labels
        self.tensors = [at for at, arg in enumerate(examples) if isinstance(arg, torch.Tensor)]
        self.numbers = [at for at, arg in enumerate(examples) if type(arg) in (int, float)]
        if not self.tensors:
            raise ValueError(f"the example inputs of the pattern {name!r} have no tensor")
        self.parameters = {
            at: Buffer(f"argument{at}", tuple(examples[at].shape), examples[at].dtype) for at in self.tensors
        }
        self.example_calls = self._recorded(examples)
        aten_calls.vouch_for_custom_ops(self.example_calls)
        self.terms = self._terms(examples)
        self.has_sum = any(term.op == "sum" for term in tm.walk(self.terms))
        self.anchors = self._anchors()

    def _recorded(self, examples: Sequence[Any]) -> aten_calls.Recording:
        args = self._distinct(examples)
        with fake_tensors.without_guards(args[self.tensors[0]]):
            return aten_calls.record(lambda: self.function(*args), args, Modes.current(), RULES)

    def _anchors(self) -> list[Anchor]:
        """The largest result, then any that it takes to reach the other arguments."""
        results = [Anchor(self, at) for at in range(len(self.terms))]
        results.sort(key=lambda result: -result.size)
        if len(results[0].tensors) < len(self.tensors):
            # The search goes backwards, so it meets the last one first.
            results.sort(key=lambda result: (-result.size, -result.index))
        found, unreached = [], set(self.tensors)
        for result in results:
            found += [result] * (not unreached.isdisjoint(result.tensors))
            unreached -= set(result.tensors)
        if unreached:
            raise ValueError(
                f"no result of the pattern {self.name!r} depends on its {self._labels[min(unreached)]}"
            )
        return found

    @functools.cached_property
    def forms(self) -> list[list[Term]]:
        """Its results with each number that it captures at zero and not, since adding zero is not seen."""
        forms = [self.terms]
        choices = [
            (arg or arg + 1, arg * 0) if at in self.numbers else (arg,)
            for at, arg in enumerate(self.examples)
        ]
        for examples in itertools.islice(itertools.product(*choices), _MOST_FORMS if self.numbers else 0):
            with contextlib.suppress(Exception):  # It does not accept these numbers.
                forms.append(self._terms(examples))
        return forms

    def _distinct(self, examples: Sequence[Any]) -> list[Any]:
        """One tensor given twice still stands for two arguments."""
        return [fake_tensors.distinct(arg) if at in self.tensors else arg for at, arg in enumerate(examples)]

    def _terms(self, examples: Sequence[Any]) -> list[Term]:
        """Its results, in terms of `parameters`."""
        args = self._distinct(examples)
        known = {id(args[at]): _array(buffer) for at, buffer in self.parameters.items()}
        with fake_tensors.without_guards(args[self.tensors[0]]):
            results = self.trace(args, known, eager.as_expr, Modes.current())
        return [result(ix.axes_for(result.shape)) for result in results]

    def variants(self) -> list[Formula]:
        """Itself, and itself with each exponent that it captures at the values that have a form of their own."""
        found = [self]
        for at in filter(self._is_exponent, self.numbers):
            for exponent in [*(power for power in POWERS if power != 1), _PLAIN_EXPONENT]:
                if exponent != self.examples[at]:
                    examples = [*self.examples[:at], exponent, *self.examples[at + 1 :]]
                    found.append(Formula(self.name, self.function, examples, self._labels))
        return found

    def _is_exponent(self, at: int) -> bool:
        """Whether it raises a tensor to the number in this place."""
        try:
            recording = self._recorded([*self.examples[:at], _PLAIN_EXPONENT, *self.examples[at + 1 :]])
        except Exception:  # It is a size or an axis, say.
            return False
        exponents = (call.arguments["exponent"] for call in recording.calls if call.name == "pow")
        return repr(_PLAIN_EXPONENT) in map(repr, exponents)

    def trace(
        self,
        args: Sequence[Any],
        known: dict[int, Array],
        size: Callable[[Any], Expr],
        modes: Modes,
        stored: bool = False,
    ) -> list[Array]:
        """The function's results on fake tensors, whose arrays `known` has by `id`."""
        recording = aten_calls.record(lambda: self.function(*args), args, modes, RULES)
        theirs = {fake_tensors.storage(args[at]) for at in self.tensors}
        if not recording.repeatable or any(
            fake_tensors.storage(tensor) in theirs for tensor in recording.written
        ):
            raise ValueError(
                f"the pattern {self.name!r} must not modify its arguments, draw random numbers or communicate"
            )
        if mixed := next((call.name for call in recording.calls if _mixes_dtypes(call)), None):
            raise ValueError(f"the pattern {self.name!r} gives `{mixed}` tensors of different dtypes")
        results = lift(recording, known, size, opaque=True, mark=ranges.stored if stored else None)
        if not results or None in results:
            raise ValueError(
                f"the pattern {self.name!r} must return tensors that PyTorch ops compute from its arguments"
            )
        return [result for result in results if result]


class Anchor:
    """One of a formula's results, from which a search finds the arguments that it reads."""

    def __init__(self, formula: Formula, index: int) -> None:
        self._formula, self.index = formula, index
        term = formula.terms[index]
        read = {own.tensor for own in tm.reads(term)}
        self.tensors = [at for at, buffer in formula.parameters.items() if buffer in read]
        self.size = len(list(tm.walk([term])))
        self.functions, self.is_total = fingerprint.functions(term), fingerprint.is_total(term)
        self.has_sum = any(part.op == "sum" for part in tm.walk([term]))
        self.occurrences = fingerprint.occurrences(term).total()
        # A sum over a size of 1 is no sum, so other shapes give at most this many, unless an example has that size.
        is_degenerate = any(1 in buffer.shape for buffer in formula.parameters.values())
        self.most_sums = self.occurrences if is_degenerate else fingerprint.summed_addends(term, {})
        self._assignments: dict[int, dict[fingerprint.Print, list[tuple[int, ...]]]] = {}

    def assignments(self, count: int, result: fingerprint.Print) -> list[tuple[int, ...]]:
        """The ways to give it all of `count` numbered tensors, as arguments, so that it has this fingerprint."""
        if count not in self._assignments:
            found = self._assignments[count] = {}
            parameters = [self._formula.parameters[at] for at in self.tensors]
            forms = {terms[self.index] for terms in self._formula.forms}
            for places in itertools.product(range(count), repeat=len(parameters)):
                given = dict(zip(parameters, map(fingerprint.argument, places), strict=True))
                for own in {fingerprint.fingerprint(t, given) for t in forms if len(set(places)) == count}:
                    found.setdefault(own, []).append(places)
        return self._assignments[count].get(result, [])


def _array(buffer: Buffer) -> Array:
    return Array(buffer.shape, buffer.dtype, lambda indices: tm.read(buffer, indices))


def _mixes_dtypes(call: aten_calls.AtenCall) -> bool:
    dtypes = {leaf.dtype for leaf in pytree.tree_leaves(call.arguments) if isinstance(leaf, torch.Tensor)}
    return call.name in _OF_ONE_DTYPE and len(dtypes) > 1
