"""A user's pattern function, traced into terms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusion_backend._torch import dynamo, eager
from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Expr
from fusion_backend.matching import fingerprint
from fusion_backend.matching.array import RULES, Array
from fusion_backend.matching.lift import lift
from fusion_backend.matching.rules.arithmetic import POWERS

_PLAIN_EXPONENT = 1.375  # one with no form but `pow`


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
        # One tensor given twice still stands for two arguments.
        args = [dynamo.distinct(arg) if at in self.tensors else arg for at, arg in enumerate(self.examples)]
        self.parameters = [
            Buffer(f"argument{at}", tuple(args[at].shape), args[at].dtype) for at in self.tensors
        ]
        known = {
            id(args[at]): _array(buffer) for at, buffer in zip(self.tensors, self.parameters, strict=True)
        }
        results = self.trace(args, known, eager.as_expr, dynamo.Modes.current())
        self.terms = [result(ix.axes_for(result.shape)) for result in results]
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
        results = lift(recording, known, size, opaque=True, stored=stored)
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
