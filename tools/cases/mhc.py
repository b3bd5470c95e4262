"""mHC with four streams, 20 Sinkhorn rounds and trained-size weights."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fusion_backend.lowerings.mhc.functions import pre_reference
from tools.cases import Case, Contender

STREAMS, ROWS = 4, 24


def pre(
    x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, base: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    return pre_reference(x, weight, scale, base, 1e-6, 1e-6, 1e-6, 2.0, 20)


def pre_inputs(tokens: int, hidden: int, device: str = "cuda") -> list[torch.Tensor]:
    x = torch.randn(tokens, STREAMS, hidden, device=device, dtype=torch.bfloat16)
    weight = torch.randn(ROWS, STREAMS * hidden, device=device) * 0.02
    return [x, weight, torch.ones(3, device=device), torch.randn(ROWS, device=device) * 0.1]


def check_pre(result: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> None:
    exact = pre(*(tensor.double() for tensor in inputs))
    for ours, theirs, (rtol, atol) in zip(
        result, exact, [(1e-5, 1e-6), (1e-5, 1e-6), (1e-2, 2e-3)], strict=True
    ):
        torch.testing.assert_close(ours.double(), theirs, rtol=rtol, atol=atol)


def _dynamic(hidden: int) -> Callable[..., Any]:
    """One graph for every token count, first traced at another. Dynamo always compiles one token apart."""
    compiled = torch.compile(lambda *inputs: pre(*inputs), backend="fusion")
    for tokens in (34, 65):
        compiled(*pre_inputs(tokens, hidden))
    return compiled


def _deep_gemm() -> Callable[..., Any]:
    """Only the norm and the product, in TF32: a lower bound on any pipeline built on it."""
    import deep_gemm

    def run(x: torch.Tensor, weight: torch.Tensor, *_: torch.Tensor) -> Any:
        splits = max(1, min(132 // -(-len(x) // 64), weight.shape[1] // 256))
        product, squares = weight.new_empty(splits, len(x), ROWS), weight.new_empty(splits, len(x))
        deep_gemm.tf32_hc_prenorm_gemm(x.flatten(1), weight, product, squares, splits)
        return product, squares

    return run


def cases() -> Iterator[Case]:
    for hidden in (4096, 7168):
        for tokens in (1, 128, 1010, 8192):
            yield Case(
                f"mhc_pre/{tokens}x{hidden}",
                pre,
                functools.partial(pre_inputs, tokens, hidden),
                check_pre,
                moved_bytes=tokens * ((STREAMS + 1) * hidden * 2 + 20 * 4) + ROWS * STREAMS * hidden * 4,
                others={
                    "dynamic": Contender(functools.partial(_dynamic, hidden), ours=True),
                    "deep_gemm (product only)": Contender(_deep_gemm),
                },
            )
