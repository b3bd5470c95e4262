"""The pre step: a normalised product, the user's gates on it, and the mix of the streams.

Two passes. The first takes the product and the sum of squares, with the sum split over programs.
The second adds the partial sums in a fixed order; some of its programs then compute the gates
while the others mix the streams, so the Sinkhorn rounds cost no time.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusion_backend.codegen.op import TemplateOp
from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.evaluate import on_tensors
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.mhc import pre_backward, tiles
from fusion_backend.lowerings.mhc.operands import TEMPLATES, Gate, Operands, gate_tokens
from fusion_backend.lowerings.mhc.post import MhcPost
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

    def _mixed(self, mix: Term) -> Term:
        token, stream, column = self.operands.token, self.operands.stream, self.operands.column
        mixed = tm.reduce("sum", [stream], mix * self.operands.residual[token, stream, column])

        def filled(term: Term) -> Term | None:
            return tm.cast(mixed, term.dtype) if term is self.operands.mixed_element(term.dtype) else None

        return tm.rewrite([self.after_mix], filled)[0] if self.after_mix else mixed

    def plan(self, planner: Planner, after: MhcPost | None = None) -> None:
        partials, most_splits = ProductPass(self.operands, after, self.splits, self.batch_invariant).plan(
            planner
        )
        splits = {Axis("split", partials.shape[0]): block_for(most_splits)}

        def merged(term: Term) -> Term | None:
            is_sum = term.tensor == self.operands.sums
            return tm.reduce("sum", splits, partials[(*splits, *term.indices)]) if is_sum else None

        gates, mix = self._gate_programs(planner, splits, merged), self._mix_programs(planner, splits, merged)
        planner.launch(
            TEMPLATES / "mhc_pre_finish.py.jinja",
            [sum(part["programs"] for part in (gates, mix) if part)],
            num_warps=tiles.MIX.num_warps * (2 if mix and mix["width"] > 4096 else 1),
            gates=gates,
            mix=mix,
        )

    def _gate_programs(self, planner: Planner, splits: dict[Axis, int], merged: Any) -> dict[str, Any] | None:
        token, sums = self.operands.token, self.operands.sums
        stores = {
            out[(token, *g.axes)]: tm.cast(g.value, g.dtype)
            for out, g in zip(self.gate_outputs, self.gates, strict=True)
        }
        if self.trains:
            row = Axis("r0", sums.shape[1])
            stores[sums[token, row]] = sums[token, row]
        if not stores:
            return None
        count = (
            tiles.GATE_TOKENS
            if self.batch_invariant
            else gate_tokens(token, [gate.value for gate in self.gates])
        )
        values = tm.rewrite(list(stores.values()), merged)
        tile = Tile(planner, {token: count, **splits}, [*stores, *values])
        programs = planner.scalar("gate_programs", ix.ceildiv(token.size, count))
        return {
            "tile": tile,
            "tokens": count,
            "programs": programs,
            "code": tile.store(dict(zip(stores, values, strict=True))),
        }

    def _mix_programs(self, planner: Planner, splits: dict[Axis, int], merged: Any) -> dict[str, Any] | None:
        if self.mix is None:
            return None
        token, column = self.operands.token, self.operands.column
        mixed = self._mixed(*tm.rewrite([self.mix], merged))
        width = min(block_for(column.size), tiles.MIX.elements // block_for(self.operands.stream.size))
        width = block_for(column.size) if self.after_mix else width
        tile, blocks = Tile(planner, {**splits, column: width}, [mixed]), ix.ceildiv(column.size, width)
        code = tile.store({self.mixed[token, column]: mixed})
        return {"tile": tile, "width": width, "blocks": blocks, "programs": token.size * blocks, "code": code}

    def reference(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        flat, weight = tensors[0].flatten(1).float(), tensors[1].float()
        sums = torch.cat([flat @ weight.T, flat.square().sum(1, keepdim=True)], 1)
        evaluate, token = (
            on_tensors([*self.inputs, self.operands.sums], [*tensors, sums]),
            self.operands.token,
        )
        results = [evaluate(tm.cast(gate.value, gate.dtype), (token, *gate.axes)) for gate in self.gates]
        if self.mix is not None:
            results.append(
                evaluate(tm.cast(self._mixed(self.mix), self.mix_dtype), (token, self.operands.column))
            )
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
