"""A block as a few large sums, its stages, and the cheap code that joins them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term


@dataclass(frozen=True)
class Stage:
    """`total` stands for the product of `operands`, summed over `axes` in float32.

    An operand may be gathered, or be a hole that reads the totals of earlier stages.
    """

    total: Term
    axes: tuple[Axis, ...]
    operands: tuple[Term, ...]
    dtype: torch.dtype  # of the user's product. Operands may be rounded to it, and no further.
    is_matmul: bool  # False for a multiplication and a sum, which never use TF32


@dataclass(frozen=True)
class Region:
    """What an op computes. The terms read `inputs` and the stages' totals, and nothing of the user's graph."""

    inputs: tuple[Any, ...]  # buffers: the skeleton's parts, then whatever else its holes read
    stages: tuple[Stage, ...]  # each after those that it reads
    results: tuple[tuple[Term, Term], ...]  # an element of each output, and its value
    sizes: tuple[Expr, ...] = ()  # the symbols that are no dimension of an input
