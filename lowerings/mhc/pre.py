"""The pre step: a normalised product, the user's gates on it, and the mix of the streams.

Two passes: `product.py` takes the product and the sum of squares, and `finish.py` the gates and the mix.
`one_pass.py` does both at once for a narrow product.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import sympy
import torch

from fusion_backend.codegen.op import TemplateOp
from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.ir import term as tm
from fusion_backend.ir.evaluate import on_tensors
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.mhc import finish, one_pass, pre_backward, streams
from fusion_backend.lowerings.mhc.operands import Gate, Operands
from fusion_backend.lowerings.mhc.post import MhcPost
from fusion_backend.lowerings.mhc.post_product import PostProduct
from fusion_backend.lowerings.mhc.product import ProductPass


@dataclass(frozen=True)
class MhcPre(TemplateOp, name="mhc_pre"):
    """Takes the residual, the weight and `parameters`. Returns the gates, the mix if any, and `sums` if it trains."""

    operands: Operands
    parameters: tuple[Buffer, ...]  # what else the holes read
    gates: tuple[Gate, ...]
    mix: Term | None  # a stream's weight, in terms of `operands.token` and `operands.stream`
    mix_dtype: torch.dtype
    trains: bool
    splits: int | None = None  # a hint
    batch_invariant: bool = False
    after_mix: Term | None = None  # what is returned for the mix, such as its norm, over `operands.column`

    @property
    def inputs(self) -> Sequence[Buffer]:
        return (self.operands.residual, self.operands.weight, *self.parameters)

    @property
    def gate_outputs(self) -> list[Buffer]:
        tokens = self.operands.token.size
        return [
            Buffer(f"gates{at}", (tokens, *(a.size for a in g.axes)), g.dtype)
            for at, g in enumerate(self.gates)
        ]

    @property
    def mixed(self) -> Buffer:
        return Buffer("mixed", (self.operands.token.size, self.operands.column.size), self.mix_dtype)

    @property
    def outputs(self) -> Sequence[Buffer]:
        return [
            *self.gate_outputs,
            *[self.mixed] * (self.mix is not None),
            *[self.operands.sums] * self.trains,
        ]

    @property
    def mix_weights(self) -> list[Term]:
        """Each stream's weight in the mix."""
        stream = self.operands.stream
        return (
            [tm.substitute(self.mix, {stream: sympy.Integer(i)}) for i in range(stream.size)]
            if self.mix
            else []
        )

    def mixed_from(self, total: Term) -> Term:
        """What is returned for the mix `total`."""

        def filled(term: Term) -> Term | None:
            return tm.cast(total, term.dtype) if term is self.operands.mixed_element(term.dtype) else None

        return tm.rewrite([self.after_mix], filled)[0] if self.after_mix else total

    def as_batch_invariant(self) -> MhcPre:
        return dataclasses.replace(self, batch_invariant=True)

    def plan(self, planner: Planner, after: MhcPost | None = None) -> None:
        if one_pass.suits(self):
            return one_pass.plan(planner, self)
        weights = self.mix_weights
        if self.after_mix or any(read.tensor == self.operands.sums for read in tm.reads(*weights)):
            weights = []  # The mix needs whole rows, so it is left to the last kernel.
        post_product = PostProduct(self.operands, after, weights, self.mixed) if after else None
        product = ProductPass(self.operands, after, self.splits, self.batch_invariant, post_product)
        for partials in product.plan(planner):
            finish.plan(planner, self, partials, written=after is not None)

    def reference(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        vectors = streams.by_token(tensors[0]).float().flatten(1).unflatten(1, (self.operands.vectors, -1))
        sums = torch.cat([(vectors @ tensors[1].float().T).flatten(1), vectors.square().sum(2)], 1)
        evaluate, token = (
            on_tensors([*self.inputs, self.operands.sums], [*tensors, sums]),
            self.operands.token,
        )
        results = [evaluate(tm.cast(gate.value, gate.dtype), (token, *gate.axes)) for gate in self.gates]
        if self.mix is not None:
            stream, column = self.operands.stream, self.operands.column
            total = tm.reduce("sum", [stream], self.mix * self.operands.element(token, stream, column))
            results.append(evaluate(tm.cast(self.mixed_from(total), self.mix_dtype), (token, column)))
        return [*results, *[sums.detach()] * self.trains]

    def saved(self, outputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        return outputs[-1:] if self.trains else ()

    def backward(
        self, tensors: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], grads: Sequence[torch.Tensor],
        needed: Sequence[bool], carried: torch.Tensor | None = None,
    ) -> Sequence[torch.Tensor | None]:  # fmt: skip
        """`carried` is a gradient that reaches the residual another way, to be added to this step's."""
        op = (
            pre_backward.gradient_op(self, tuple(needed), carried is not None and needed[0])
            if self.trains
            else None
        )
        if op is not None:
            return op.gradients(tensors, outputs[0], grads[:-1], carried)
        first, *others = super().backward(tensors, outputs, grads, needed)
        return [carried if first is None else first if carried is None else first + carried, *others]


@dataclass(frozen=True)
class MhcPostPre(TemplateOp, name="mhc_post_pre"):
    """A post step and the pre step on its result, whose product is taken while that is written.

    Takes the post step's inputs, then the pre step's but for the residual. Returns the new residual,
    then the pre step's results.
    """

    post: MhcPost
    pre: MhcPre

    @staticmethod
    def of(post: MhcPost, pre: MhcPre) -> MhcPostPre:
        """A pre step without a mix sees one long stream; here it takes the post step's view."""
        return MhcPostPre(
            post, dataclasses.replace(pre, operands=Operands(post.outputs[0], pre.operands.weight))
        )

    @property
    def inputs(self) -> Sequence[Buffer]:
        return (*self.post.inputs, *self.pre.inputs[1:])

    @property
    def outputs(self) -> Sequence[Buffer]:
        return (*self.post.outputs, *self.pre.outputs)

    def as_batch_invariant(self) -> MhcPostPre:
        return dataclasses.replace(self, pre=self.pre.as_batch_invariant())

    def plan(self, planner: Planner) -> None:
        self.pre.plan(planner, after=self.post)

    def saved(self, outputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        return (outputs[0], *self.pre.saved(outputs[1:]))

    def backward(
        self,
        tensors: Sequence[torch.Tensor],
        outputs: Sequence[torch.Tensor],
        grads: Sequence[torch.Tensor],
        needed: Sequence[bool],
    ) -> Sequence[torch.Tensor | None]:
        count = len(self.post.inputs)
        upstream = any(needed[:count])
        grad, *later = self.pre.backward(
            (outputs[0], *tensors[count:]),
            outputs[1:],
            grads[1:],
            (upstream, *needed[count:]),
            carried=grads[0],
        )
        earlier = (
            self.post.backward(tensors[:count], (), [grad], needed[:count])
            if upstream and grad is not None
            else [None] * count
        )
        return [*earlier, *later]
