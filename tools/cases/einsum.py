"""Contractions in bfloat16: long sums, per-head products, and batch-invariant linear layers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fusion_backend import ops
from tools.cases import Case, Contender

EXPRESSIONS = {"bmk": "bmk,bnk->mn", "bhr": "bhr,hdr->bhd", "bhd": "bhd,hdr->bhr", "matmul": "mk,kn->mn"}
LONG_SUMS = ((128, 384, 128), (256, 256, 256), (384, 128, 384))  # m, n, k
HEADS, LATENT, HEAD = 128, 512, 128
LINEARS = [(tokens, 4096, 4096) for tokens in (1, 16, 128, 512, 4096)] + [
    (1, 14336, 4096),
    (4096, 14336, 4096),
]


def random(*shape: int, device: str = "cuda") -> torch.Tensor:
    return torch.randn(shape, device=device, dtype=torch.bfloat16)


def long_sum_inputs(b: int, m: int, n: int, k: int, device: str = "cuda") -> list[torch.Tensor]:
    return [random(b, m, k, device=device), random(b, n, k, device=device)]


def per_head_inputs(expr: str, tokens: int, device: str = "cuda") -> list[torch.Tensor]:
    x = random(tokens, HEADS, LATENT if expr.startswith("bhr") else HEAD, device=device)
    return [x, random(HEADS, HEAD, LATENT + 128, device=device)[:, :, :LATENT]]


def linear_inputs(tokens: int, width: int, outputs: int, device: str = "cuda") -> list[torch.Tensor]:
    return [random(tokens, width, device=device), random(outputs, width, device=device).T]


def difference(x: torch.Tensor, y: torch.Tensor) -> float:
    """`1 − 2Σxy / Σ(x² + y²)`, in the form that does not cancel."""
    x, y = x.double(), y.double()
    return float((x - y).square().sum() / (x.square() + y.square()).sum())


def _check(expr: str, dtype: torch.dtype, bound: float) -> Callable[[Any, Sequence[Any]], None]:
    def check(result: torch.Tensor, inputs: Sequence[torch.Tensor]) -> None:
        found = difference(result, torch.einsum(expr, *(tensor.to(dtype) for tensor in inputs)))
        assert found < bound, f"the difference from {dtype} is {found:.3g}"

    return check


def _einsum_case(name: str, expr: str, inputs: Any, check: Any, elements: int, flops: int) -> Case:
    return Case(
        f"einsum/{name}",
        lambda a, b: torch.einsum(expr, a, b),
        inputs,
        check,
        moved_bytes=2 * elements,
        flops=flops,
        others={"ops.einsum": Contender(lambda: functools.partial(ops.einsum, expr), ours=True)},
    )


def cases() -> Iterator[Case]:
    for b in (129, 4096):
        for m, n, k in LONG_SUMS:
            yield _einsum_case(
                f"bmk/{b}x{m}x{n}x{k}",
                "bmk,bnk->mn",
                functools.partial(long_sum_inputs, b, m, n, k),
                _check("bmk,bnk->mn", torch.float32, 1e-5),
                b * (m + n) * k + m * n,
                2 * b * m * n * k,
            )
    for expr in ("bhr,hdr->bhd", "bhd,hdr->bhr"):
        for tokens in (128, 4096):
            yield _einsum_case(
                f"{expr[:3]}/{tokens}",
                expr,
                functools.partial(per_head_inputs, expr, tokens),
                _check(expr, torch.bfloat16, 1e-10),
                HEADS * (tokens * (LATENT + HEAD) + LATENT * HEAD),
                2 * tokens * HEADS * LATENT * HEAD,
            )
    for tokens, width, outputs in LINEARS:
        yield Case(
            f"matmul_persistent/{tokens}x{width}x{outputs}",
            lambda a, b: a @ b,
            functools.partial(linear_inputs, tokens, width, outputs),
            _check("mk,kn->mn", torch.float32, 1e-5),
            moved_bytes=2 * (tokens * (width + outputs) + width * outputs),
            flops=2 * tokens * width * outputs,
            options={"fusion.batch_invariant": True},
            others={"ops.matmul_persistent": Contender(lambda: ops.matmul_persistent, ours=True)},
        )
