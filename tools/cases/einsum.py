"""Contractions in bfloat16: long sums, per-head products, and batch-invariant linear layers."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fusion_backend import ops
from fusion_backend.codegen.products import tiles
from fusion_backend.lowerings.experts.grouped_mm import grouped_product
from tools import peers
from tools.cases import Case, Contender, Search

EXPRESSIONS = {"bmk": "bmk,bnk->mn", "bhr": "bhr,hdr->bhd", "bhd": "bhd,hdr->bhr", "matmul": "mk,kn->mn"}
LONG_SUMS = ((128, 384, 128), (256, 256, 256), (384, 128, 384))  # m, n, k
HEADS, LATENT, HEAD = 128, 512, 128
# At 1100 and 2200 tokens, the last wave of tiles is mostly empty.
LINEARS = [(tokens, 4096, 4096) for tokens in (1, 16, 128, 512, 560, 1100, 2200, 4096)] + [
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


def linear_inputs(
    tokens: int, width: int, outputs: int, device: str = "cuda", dtype: torch.dtype = torch.bfloat16
) -> list[torch.Tensor]:
    x, weight = (torch.randn(rows, width, device=device, dtype=dtype) for rows in (tokens, outputs))
    return [x, weight.T]


def expert_inputs(tokens: int, dtype: torch.dtype) -> list[torch.Tensor]:
    """For Qwen3-MoE's up projection, with about `tokens` for each of 128 experts."""
    x, weight = (torch.randn(128, rows, 2048, device="cuda", dtype=dtype) for rows in (tokens, 1536))
    ends = torch.randint(128, (128 * tokens,), device="cuda").bincount(minlength=128).cumsum(0)
    return [x.flatten(0, 1), weight.mT, ends.int()]


def _check_experts(result: torch.Tensor, inputs: Sequence[torch.Tensor]) -> None:
    x, weight, ends = inputs
    groups = zip(x.float().tensor_split(ends[:-1].tolist()), weight.float(), strict=True)
    found = difference(result, torch.cat([rows @ own for rows, own in groups]))
    assert found < 1e-5, f"the difference from float32 is {found:.3g}"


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
        others={
            "DeepGEMM": Contender(functools.partial(peers.deep_gemm_einsum, expr)),
        },
        op=functools.partial(ops.einsum, expr),
    )


def _long_sum_case(b: int, m: int, n: int, k: int) -> Case:
    return _einsum_case(
        f"bmk/{b}x{m}x{n}x{k}",
        "bmk,bnk->mn",
        functools.partial(long_sum_inputs, b, m, n, k),
        _check("bmk,bnk->mn", torch.float32, 1e-5),
        b * (m + n) * k + m * n,
        2 * b * m * n * k,
    )


def _per_head_case(expr: str, tokens: int) -> Case:
    return _einsum_case(
        f"{expr[:3]}/{tokens}",
        expr,
        functools.partial(per_head_inputs, expr, tokens),
        _check(expr, torch.bfloat16, 1e-10),
        HEADS * (tokens * (LATENT + HEAD) + LATENT * HEAD),
        2 * tokens * HEADS * LATENT * HEAD,
    )


def _experts_case(tokens: int, dtype: torch.dtype) -> Case:
    return Case(
        f"invariant/experts/{tokens}",
        lambda x, weight, ends: torch._grouped_mm(x, weight, ends),
        functools.partial(expert_inputs, tokens, dtype),
        _check_experts,
        moved_bytes=dtype.itemsize * 128 * (tokens * (2048 + 1536) + 2048 * 1536),
        flops=2 * 128 * tokens * 2048 * 1536,
        options={"fusion.batch_invariant": True},
        op=grouped_product,
    )


def _linear_case(tokens: int, width: int, outputs: int, dtype: torch.dtype = torch.bfloat16) -> Case:
    is_wide = dtype == torch.float32
    return Case(
        f"matmul_persistent/{'float32/' * is_wide}{tokens}x{width}x{outputs}",
        lambda a, b: a @ b,
        functools.partial(linear_inputs, tokens, width, outputs, dtype=dtype),
        _check("mk,kn->mn", torch.float64, 1e-12) if is_wide else _check("mk,kn->mn", torch.float32, 1e-5),
        moved_bytes=dtype.itemsize * (tokens * (width + outputs) + width * outputs),
        flops=2 * tokens * width * outputs,
        options={"fusion.batch_invariant": True},
        op=ops.matmul_persistent,
    )


def cases() -> Iterator[Case]:
    yield from (_long_sum_case(b, *shape) for b in (129, 4096) for shape in LONG_SUMS)
    for expr in (EXPRESSIONS["bhr"], EXPRESSIONS["bhd"]):
        yield from (_per_head_case(expr, tokens) for tokens in (128, 4096))
    yield _long_sum_case(5000, 192, 320, 128)
    yield from (_linear_case(*shape) for shape in LINEARS)
    yield _linear_case(512, 256, 1024, torch.float32)
    yield from (_experts_case(tokens, torch.bfloat16) for tokens in (4, 512))


def searches() -> Iterator[Search]:
    yield from _hopper_searches()
    choices = {"depth": (32, 64, 128), "num_warps": (2, 4, 8), "num_stages": (2, 3, 4)}
    rows = [row for table in tiles.FLOAT for row in table.rows]
    shapes = [(2048, 2048, 2048), (512, 256, 1024), (16, 1024, 4096), (128, 16384, 128), (16, 16384, 128)]
    for row, shape in zip(rows, shapes, strict=True):
        # An invariant product would keep its own depth, and would not be split.
        plain = functools.partial(ops.einsum, "mk,kn->mn")
        yield Search(row, choices, [dataclasses.replace(_linear_case(*shape, torch.float32), op=plain)])


def _hopper_searches() -> Iterator[Search]:
    """For each row of the Hopper table, cases that take it. Its rows and columns are part of that choice."""
    bhr, bhd, linear = EXPRESSIONS["bhr"], EXPRESSIONS["bhd"], _linear_case
    judges = {
        "short/128x64": [_per_head_case(bhr, 128)],
        "once/64x32": [linear(64, 4096, 4096), linear(256, 4096, 1024)],
        "once/64x64": [linear(128, 4096, 4096), linear(64, 4096, 6144)],
        "once/64x96": [linear(192, 4096, 4096), linear(128, 4096, 6144)],
        "once/64x128": [linear(256, 4096, 4096), linear(1024, 4096, 1024)],
        "once/64x192": [linear(384, 4096, 4096), linear(256, 4096, 6144)],
        "once/128x128": [linear(512, 4096, 4096), linear(128, 4096, 14336)],
        "once/64x256": [linear(320, 4096, 6144)],
        "once/128x160": [linear(640, 4096, 4096), linear(384, 4096, 6144)],
        "once/64x320": [linear(320, 4096, 8192)],
        "once/128x192": [linear(768, 4096, 4096), linear(512, 4096, 6144)],
        "once/64x384": [linear(192, 4096, 14336)],
        "once/128x256": [linear(900, 4096, 4096), linear(1024, 4096, 4096)],
        "once/128x320": [linear(1100, 4096, 4096), linear(1280, 4096, 4096)],
        "many/128x256": [linear(2048, 4096, 4096), linear(4096, 4096, 4096)],
        "short/128x256": [_per_head_case(bhd, 128), _per_head_case(bhd, 4096)],
        "short/128x128": [_per_head_case(bhr, 1024), _per_head_case(bhr, 4096)],
        "many/128x192": [linear(1536, 4096, 6144), linear(640, 4096, 14336)],
        "many/128x128": [linear(768, 4096, 14336), linear(1024, 4096, 14336)],
        "few/64x128": [linear(1, 4096, 14336), linear(32, 4096, 14336)],
        "few/64x64": [linear(32, 4096, 6144)],
        "few/64x32": [linear(32, 4096, 4096), linear(32, 14336, 4096)],
        "few/16x64": [linear(1, 4096, 6144)],
        "few/16x32_long": [linear(1, 14336, 4096), linear(16, 14336, 4096)],
        "few/16x32": [linear(1, 4096, 4096), linear(16, 4096, 4096)],
        "few/16x16": [linear(1, 4096, 1024), linear(32, 4096, 1024)],
        "few/32x32": [linear(16, 256, 256)],
        "split/128x256": [_long_sum_case(1024, 512, 512, 128)],
        "split/64x320": [_long_sum_case(5000, 192, 320, 128)],
        "split/128x192": [_long_sum_case(5000, 320, 192, 128)],
        "split/128x128": [_long_sum_case(4096, *shape) for shape in LONG_SUMS[1:]],
        "split/64x64": [_long_sum_case(129, *shape) for shape in LONG_SUMS],
        "split/64x128": [_long_sum_case(4096, *LONG_SUMS[0]), _long_sum_case(1024, *LONG_SUMS[2])],
    }
    for name, row in tiles.HOPPER.items():
        choices: dict[str, Sequence[Any]] = {
            "depth": (256, 512) if row.stored.rows * row.stored.columns <= 1024 else (64, 128, 256),
            "num_warps": (4, 8) if row.stored.rows >= 128 else (2, 4),
            "num_stages": (3, 4, 5, 6, 8),
        }
        yield Search(row, choices, judges[name])
