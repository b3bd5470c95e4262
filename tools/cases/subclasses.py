"""Linear layers that torchao has quantised."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tools.cases import Case

WIDTH, OUTPUTS = 4096, 14336


def _inputs(name: str, rows: int) -> list[Any]:
    from torchao import quantization
    from torchao.prototype.mx_formats import NVFP4WeightOnlyConfig

    config = {
        "int8": quantization.Int8WeightOnlyConfig(),
        "int4": quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(128)),  # type: ignore[attr-defined]
        "float8": quantization.Float8WeightOnlyConfig(),
        "nvfp4": NVFP4WeightOnlyConfig(),
    }[name]
    config.set_inductor_config = False  # It would change the settings of every later case.
    layer = torch.nn.Linear(WIDTH, OUTPUTS, bias=False, dtype=torch.bfloat16, device="cuda")
    quantization.quantize_(layer, config)
    return [torch.randn(rows, WIDTH, dtype=torch.bfloat16, device="cuda"), layer.weight]


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x, weight)


def _check(result: Tensor, given: Sequence[Any]) -> None:
    x, weight = given
    exact = x.double() @ weight.dequantize().double().T
    assert (result - exact).norm() <= 2**-7 * exact.norm(), (
        "it is further from float64 than rounding explains"
    )


def cases() -> Iterator[Case]:
    for name in ("int8", "int4", "float8", "nvfp4"):
        moved = WIDTH * OUTPUTS * (9 if name == "nvfp4" else 16) // 16
        for rows in (1, 16):
            yield Case(
                f"torchao/{name}/{rows}", linear, functools.partial(_inputs, name, rows), _check, moved
            )
