"""A user's template op. Stored programs hash this file and the template beside it, so neither may change."""

import enum
from dataclasses import dataclass
from pathlib import Path

import torch

from fusion_backend.codegen.op import TemplateOp
from fusion_backend.codegen.plan import Buffer
from fusion_backend.codegen.tile import Tile
from fusion_backend.ir import index

SIZE = index.size_symbol("size")


class Sign(enum.Enum):
    PLUS, MINUS = 1, -1


@dataclass(frozen=True)
class Affine(TemplateOp, name="stored_affine"):
    dtype: torch.dtype
    numbers: tuple
    sign: Sign
    note: object = None

    @property
    def inputs(self):
        return [Buffer("x", (SIZE,), self.dtype)]

    @property
    def outputs(self):
        return [Buffer("out", (SIZE,), self.dtype)]

    def plan(self, planner):
        i, [x], [out], (scale, shift) = index.Axis("i", SIZE), self.inputs, self.outputs, self.numbers
        code = Tile(planner, {i: 16}).store({out[i]: x[i] * (scale * self.sign.value) + shift})
        planner.launch(Path(__file__).with_name("own_op.py.jinja"), [index.ceildiv(SIZE, 16)], code=code)
