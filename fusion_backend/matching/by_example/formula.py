"""A user's pattern function, traced into terms."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusion_backend._torch import dynamo, eager
from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Expr
from fusion_backend.ir.term import Term
from fusion_backend.matching.by_example import fingerprint, ranges
from fusion_backend.matching.lifting.array import RULES, Array
from fusion_backend.matching.lifting.lift import lift
from fusion_backend.matching.lifting.rules.arithmetic import POWERS

_PLAIN_EXPONENT = 1.375  # one with no form but `pow`
_MOST_FORMS = 64


class Formula:
    """A function of tensors and numbers, and what its trace on the example shows."""

    def __init__(
        self, name: str, function: Callable[..., Any], example_inputs: Callable[[], Sequence[Any]]
    ) -> None:
        self.name, self.function = name, function
        examples = dynamo.as_fakes(example_inputs)
        self.examples = [examples] if isinstance(examples, torch.Tensor) else list(examples)
        self.tensors = [at for at, arg in enumerate(self.examples) if isinstance(arg, torch.Tensor)]
        self.numbers = [at for at, arg in enumerate(self.examples) if type(arg) in (int, float)]
        if not self.tensors:
            raise ValueError(f"the example inputs of the pattern {name!r} have no tensor")
        self.parameters = [
            Buffer(f"argument{at}", tuple(self.examples[at].shape), self.examples[at].dtype)
            for at in self.tensors
        ]
        self.terms = self._terms(self.examples)
        sizes = [len(list(tm.walk([term]))) for term in self.terms]
        self.main, self.size = (
            sizes.index(max(sizes)),
            max(sizes),
        )  # The search starts from the largest result.
        read = {term.tensor for term in tm.reads(self.terms[self.main])}
        if unused := [
            at for at, buffer in zip(self.tensors, self.parameters, strict=True) if buffer not in read
        ]:
            raise ValueError(
                f"the largest result of the pattern {name!r} does not depend on its argument {unused[0]}"
            )
        self.functions = fingerprint.functions(self.terms[self.main])
        self.is_total = fingerprint.is_total(self.terms[self.main])
        self.has_sum = any(term.op == "sum" for term in tm.walk(self.terms))
        self.occurrences = fingerprint.occurrences(self.terms[self.main]).total()
        # A sum over a size of 1 is no sum, so other shapes give at most this many, unless an example has that size.
        is_degenerate = any(1 in buffer.shape for buffer in self.parameters)
        self.most_sums = (
            self.occurrences if is_degenerate else fingerprint.summed_addends(self.terms[self.main], {})
        )
        self._assignments: dict[int, dict[fingerprint.Print, list[tuple[int, ...]]]] = {}

    def assignments(self, count: int, result: fingerprint.Print) -> list[tuple[int, ...]]:
        """The ways to give it all of `count` numbered tensors, as arguments, so that it has this fingerprint."""
        if count not in self._assignments:
            found = self._assignments[count] = {}
            for places in itertools.product(range(count), repeat=len(self.tensors)):
                given = dict(zip(self.parameters, map(fingerprint.argument, places), strict=True))
                for own in {
                    fingerprint.fingerprint(t, given) for t in self._forms if len(set(places)) == count
                }:
                    found.setdefault(own, []).append(places)
        return self._assignments[count].get(result, [])

    @functools.cached_property
    def _forms(self) -> set[Term]:
        """Its main result with each number that it captures at zero and not, since adding zero is not seen."""
        forms = {self.terms[self.main]}
        choices = [
            (arg or arg + 1, arg * 0) if at in self.numbers else (arg,)
            for at, arg in enumerate(self.examples)
        ]
        for examples in itertools.islice(itertools.product(*choices), _MOST_FORMS if self.numbers else 0):
            with contextlib.suppress(Exception):  # It does not accept these numbers.
                forms.add(self._terms(examples)[self.main])
        return forms

    def _terms(self, examples: Sequence[Any]) -> list[Term]:
        """Its results, in terms of `parameters`."""
        # One tensor given twice still stands for two arguments.
        args = [dynamo.distinct(arg) if at in self.tensors else arg for at, arg in enumerate(examples)]
        known = {
            id(args[at]): _array(buffer) for at, buffer in zip(self.tensors, self.parameters, strict=True)
        }
        with dynamo.without_guards(args[self.tensors[0]]):
            results = self.trace(args, known, eager.as_expr, dynamo.Modes.current())
        return [result(ix.axes_for(result.shape)) for result in results]

    def variants(self) -> list[Formula]:
        """Itself, and itself with each exponent that it captures at the values that have a form of their own."""
        found = [self]
        for at in self._exponents():
            for exponent in [*(power for power in POWERS if power != 1), _PLAIN_EXPONENT]:
                if exponent != self.examples[at]:
                    examples = [*self.examples[:at], exponent, *self.examples[at + 1 :]]
                    found.append(Formula(self.name, self.function, examples.copy))
        return found

    def _exponents(self) -> list[int]:
        """The places of the numbers that it raises a tensor to."""
        args = self.examples

        def is_exponent(at: int) -> bool:
            changed = [*args[:at], _PLAIN_EXPONENT, *args[at + 1 :]]
            try:
                recording = dynamo.record(
                    lambda: self.function(*changed), args, dynamo.Modes.current(), RULES
                )
            except Exception:  # It is a size or an axis, say.
                return False
            return any(
                call.name == "pow" and repr(call.arguments["exponent"]) == repr(_PLAIN_EXPONENT)
                for call in recording.calls
            )

        return list(filter(is_exponent, self.numbers))

    def trace(
        self,
        args: Sequence[Any],
        known: dict[int, Array],
        size: Callable[[Any], Expr],
        modes: dynamo.Modes,
        stored: bool = False,
    ) -> list[Array]:
        """The function's results on fake tensors, whose arrays `known` has by `id`."""
        recording = dynamo.record(lambda: self.function(*args), args, modes, RULES)
        theirs = {dynamo.storage(args[at]) for at in self.tensors}
        if not recording.repeatable or any(dynamo.storage(tensor) in theirs for tensor in recording.written):
            raise ValueError(
                f"the pattern {self.name!r} must not modify its arguments, draw random numbers or call a custom op"
            )
        results = lift(recording, known, size, opaque=True, mark=ranges.stored if stored else None)
        if not results or None in results or _writes_through_a_view(recording):
            raise ValueError(
                f"the pattern {self.name!r} must return tensors that PyTorch ops compute from its arguments"
            )
        return [result for result in results if result]


def _array(buffer: Buffer) -> Array:
    return Array(buffer.shape, buffer.dtype, lambda indices: tm.read(buffer, indices))


def _writes_through_a_view(recording: dynamo.Recording) -> bool:
    """`lift` follows a write only in the tensor written, so no other may share its memory."""
    tensors = [
        t for call in recording.calls for t in dynamo.leaves(call.result) if isinstance(t, torch.Tensor)
    ]
    return any(
        t is not w and dynamo.storage(t) == dynamo.storage(w) for w in recording.written for t in tensors
    )
