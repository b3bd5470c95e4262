"""The summary of a mask that is data: where it begins and ends along one axis, and where it has holes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import index as ix
from fusion_backend.ir import masks
from fusion_backend.ir import term as tm
from fusion_backend.ir.evaluate import on_tensors
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.attention import tiles
from fusion_backend.lowerings.attention.masking import CHUNKS, Masks
from fusion_backend.lowerings.attention.term_op import TEMPLATES, TermOp


@dataclass(frozen=True)
class MaskSummary(TermOp, name="attention_mask_summary"):
    """Four integers for each point of `axes`: the first index along `along` where `live` holds, one past the
    last, 1 if `plain` holds at all those between, and a bit for each of `CHUNKS` parts in which `live` ever holds.

    If `doubtful` holds anywhere, they say that nothing is live, which revives the row.
    """

    result: str
    anchor: Buffer | None  # gives the device, if the conditions read no tensor
    axes: tuple[Axis, ...]
    along: Axis
    live: Term
    plain: Term
    doubtful: Term | None
    along_keys: bool

    @staticmethod
    def of(
        result: str, found: Masks, axes: Sequence[Axis], along: Axis, along_keys: bool, anchor: Buffer
    ) -> MaskSummary | None:
        """None if limits say it all."""
        if not (conditions := found.unlimited(along)):
            return None
        live = masks.all_of(conditions)
        plain = masks.all_of([live, *(tm.apply("eq", bias, 0.0) for bias in found.biases)])
        own = tuple(axis for axis in axes if axis in plain.free)
        doubtful = found.has_large_bias if along_keys else None
        return MaskSummary(
            result, None if tm.reads(plain) else anchor, own, along, live, plain, doubtful, along_keys
        )

    @property
    def terms(self) -> list[Term]:
        anchors = [self.anchor[ix.axes_for(self.anchor.shape)]] if self.anchor else []
        return [self.plain, tm.index(self.along), *anchors]

    @property
    def outputs(self) -> Sequence[Buffer]:
        return [Buffer(self.result, (*(axis.size for axis in self.axes), 4), torch.int32)]

    @property
    def elements(self) -> list[Term]:
        return [self.outputs[0][(*self.axes, which)] for which in range(4)]

    def reference(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        """Claims holes everywhere. That is always true enough: the kernels then read the mask itself."""
        position, evaluate = tm.index(self.along), on_tensors(self.inputs, tensors)
        first = tm.reduce("amin", [self.along], tm.where(self.live, position, tm.index(self.along.size)))
        last = tm.reduce("amax", [self.along], tm.where(self.live, position + 1, 0))
        if self.doubtful:
            doubts = tm.reduce("amax", [self.along], tm.cast(self.doubtful, torch.int32))
            last = tm.where(tm.apply("eq", doubts, 0), last, 0)
        parts = (first, last, tm.const(0, torch.int64), tm.const(-1, torch.int64))
        return [torch.stack([evaluate(part, self.axes) for part in parts], -1).int()]

    def as_batch_invariant(self) -> MaskSummary:
        return self

    def plan(self, planner: Planner) -> None:
        point = Axis("point", ix.numel(axis.size for axis in self.axes))
        along = Axis("along", self.along.size)
        points = tiles.SUMMARY_ROWS if self.along_keys else tiles.SUMMARY_KEYS
        points = min(points, block_for(point.size)) if ix.is_static(point.size) else points
        step = tiles.SUMMARY_ELEMENTS // points
        step = min(step, block_for(along.size)) if ix.is_static(along.size) else step
        place = ix.flattened(self.axes, point) | {self.along: along}
        tile = Tile(planner, {point: points, along: step})
        holes = {"live": self.live} | ({} if self.plain is self.live else {"plain": self.plain})
        plain = [*holes][-1]
        holes |= {"doubtful": self.doubtful} if self.doubtful else {}
        planner.launch(
            TEMPLATES / "attention_mask_summary.py.jinja",
            [ix.ceildiv(point.size, points)],
            points=points,
            step=step,
            size=along.size,
            chunk=ix.ceildiv(along.size, CHUNKS),
            holes=tile.assign(**{name: tm.substitute(term, place) for name, term in holes.items()}),
            plain=plain,
            has_doubts=bool(self.doubtful),
            stores=[
                tile.write(tm.substitute(element, place), value)
                for element, value in zip(self.elements, ("first", "last", "is_solid", "chunks"), strict=True)
            ],
        )
