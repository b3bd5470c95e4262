"""Linear layers that torchao has quantised, beside the same codes decoded by hand."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tools.cases import Case, Contender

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


def _codes(name: str, rows: int) -> list[Tensor]:
    x, weight = _inputs(name, rows)
    per_group = [weight.scale, weight.zero_point] if name == "int4" else [weight.scale]
    return [x, weight.qdata, *(tensor.view(OUTPUTS, -1, 1) for tensor in per_group)]


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x, weight)


def by_hand(x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Tensor:
    groups = codes.unflatten(-1, (scales.shape[1], -1)).float()
    return F.linear(x, ((groups if zeros is None else groups - zeros) * scales).flatten(-2).to(x.dtype))


def _check(result: Tensor, given: Sequence[Any]) -> None:
    x, weight, *scales = given
    exact = by_hand(x.double(), weight, *scales) if scales else x.double() @ weight.dequantize().double().T
    assert (result - exact).norm() <= 2**-7 * exact.norm(), (
        "it is further from float64 than rounding explains"
    )


def cases() -> Iterator[Case]:
    compiled = functools.partial(torch.compile, by_hand, backend="fusion", dynamic=False)
    for name in ("int8", "int4", "float8", "nvfp4"):
        for rows in (1, 16):
            by_hands = {"by hand": Contender(compiled, functools.partial(_codes, name, rows), ours=True)}
            inputs = functools.partial(_inputs, name, rows)
            moved = WIDTH * OUTPUTS * (9 if name == "nvfp4" else 16) // 16
            yield Case(
                f"torchao/{name}/{rows}",
                linear,
                inputs,
                _check,
                moved,
                others={} if name == "nvfp4" else by_hands,
            )
