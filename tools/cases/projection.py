"""A norm and the products of a few rows, for the tuner. `generate.py` times projections where they overlap."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusion_backend.lowerings.projection import tiles
from fusion_backend.testing import assert_accurate, in_float64
from tools.cases import Case, Search, formats

# For the last part of a row's name: how many weights, and their rows and columns.
_SHAPES = {
    "long": (1, 2048, 8192), "many": (2, 8192, 2048), "few": (1, 2048, 2048), "many_waves": (1, 65536, 2048),
    "128": (2, 8192, 2048), "64": (1, 6144, 4096), "64_by_half": (1, 4096, 4096), "several": (3, 1024, 2048),
    "32": (1, 2048, 8192), "64_by_16": (1, 2048, 8192), "16": (1, 1024, 2048),
}  # fmt: skip


def _project(name: str, x: Tensor, *stored: Tensor) -> list[Tensor]:
    x = F.rms_norm(x, x.shape[-1:], eps=1e-6)
    return [formats.linear(name, x, *stored[at : at + 3]) for at in range(0, len(stored), 3)]


def _inputs(name: str, tokens: int, count: int, rows: int, width: int) -> list[Tensor]:
    stored = (formats.stored(name, (rows, width), 128, "cuda") for _ in range(count))
    return [
        torch.randn(tokens, width, device="cuda", dtype=torch.bfloat16),
        *(t for own in stored for t in own),
    ]


def _case(name: str, tokens: int, count: int, rows: int, width: int) -> Case:
    function = functools.partial(_project, name)

    def check(result: Any, inputs: Sequence[Tensor]) -> None:
        assert_accurate(result, function(*inputs), in_float64(function, *inputs))

    return Case(
        f"projection/{name}/{tokens}x{count}x{rows}x{width}",
        function,
        functools.partial(_inputs, name, tokens, count, rows, width),
        check,
        moved_bytes=count * rows * width * formats.FORMATS[name][1] // 8,
    )


def searches() -> Iterator[Search]:
    alone = {"rows": (1, 2, 4, 8), "num_warps": (2, 4, 8)}
    with_a_dot = {"depth": (64, 128, 256, 512), "num_warps": (4, 8), "num_stages": (3, 4, 5, 6)}
    tables = [("int4", 1, tiles.QUANTISED), *(("bfloat16", *pair) for pair in tiles.STORED.items())]
    for name, tokens, table in tables:
        for row in table.rows:
            shape = _SHAPES[row.name.rpartition("/")[2]]
            yield Search(row, alone if tokens == 1 else with_a_dot, [_case(name, tokens, *shape)])
