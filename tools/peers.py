"""Hand-written kernels from other packages, called as the cases call ours. Each raises ImportError if it is absent."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

XQA_PAGE = 128  # tokens


def deep_gemm_einsum(expr: str) -> Callable[[Tensor, Tensor], Tensor]:
    import deep_gemm

    def run(a: Tensor, b: Tensor) -> Tensor:
        left, right, result = expr.replace("->", ",").split(",")
        sizes = dict(zip(left + right, a.shape + b.shape, strict=True))
        out = a.new_empty([sizes[label] for label in result])
        deep_gemm.einsum(expr, a, b, out)
        return out

    return run


def _deep_gemm_product() -> Callable[..., tuple[Tensor, Tensor]]:
    """Only mHC's product and sum of squares, in TF32 and in splits."""
    import deep_gemm

    def run(x: Tensor, weight: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
        most = max(1, min(132 // -(-len(x) // 64), weight.shape[1] // 256))  # that fill the GPU once
        splits = max(count for count in (1, 2, 4, 8, 16) if count <= most)
        product, squares = weight.new_empty(splits, len(x), len(weight)), weight.new_empty(splits, len(x))
        deep_gemm.tf32_hc_prenorm_gemm(x.flatten(1), weight, product, squares, splits)
        return product, squares

    return run


def flashinfer_pre() -> Callable[..., Any]:
    """DeepGEMM's product, then FlashInfer's gates and mix."""
    from flashinfer import mhc

    multiply = _deep_gemm_product()

    def run(x: Tensor, weight: Tensor, scale: Tensor, base: Tensor) -> Any:
        product, squares = multiply(x, weight)
        sums = product.squeeze(0), squares.squeeze(0)
        return mhc.mhc_pre_big_fuse(
            *sums, x, scale, base, weight.shape[1], mhc_post_mult_value=2.0, num_splits=len(product)
        )

    return run


def flashinfer_post() -> Callable[..., Tensor]:
    from flashinfer import mhc

    return mhc.mhc_post


def flashinfer_post_then_pre() -> Callable[..., Any]:
    post, pre = flashinfer_post(), flashinfer_pre()

    def run(*inputs: Tensor) -> Any:
        x = post(*inputs[:4])
        return x, *pre(x, *inputs[4:])

    return run


def xqa() -> Callable[..., Tensor]:
    """Decoding over an fp8 cache `[page, token, head, channel]`, with one scale for all of it."""
    from flashinfer import decode

    workspace = torch.zeros(2**28, dtype=torch.uint8, device="cuda")

    def run(q: Tensor, k: Tensor, v: Tensor, pages: Tensor, used: Tensor) -> Tensor:
        longest = pages.shape[1] * XQA_PAGE
        return decode.xqa_batch_decode_with_kv_cache(
            q, (k, v), workspace, pages, used, longest, q.shape[2] ** -0.5
        )

    return run


def liger_loss() -> Callable[..., Tensor]:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return lambda x, weight, labels: liger_fused_linear_cross_entropy(x, weight, labels, reduction="sum")


def cut_cross_entropy_loss() -> Callable[..., Tensor]:
    """Without the filter that drops small gradients."""
    from cut_cross_entropy import linear_cross_entropy

    return lambda x, weight, labels: linear_cross_entropy(x, weight, labels, reduction="sum", filter_eps=None)


def fla_delta_rule(name: str) -> Callable[..., Any]:
    """flash-linear-attention's "gated_delta_rule" or "kda", with the norms of queries and keys."""
    function = getattr(importlib.import_module(f"fla.ops.{name}"), f"chunk_{name}")
    return functools.partial(function, output_final_state=True, use_qk_l2norm_in_kernel=True)


def fla_mamba() -> Callable[..., Any]:
    """It takes neither shared heads nor a step size, so its inputs are copied first."""
    from fla.ops.simple_gla import chunk_simple_gla

    def run(x: Tensor, step: Tensor, rate: Tensor, *shared: Tensor) -> tuple[Tensor, Tensor]:
        k, q = (tensor.repeat_interleave(x.shape[2] // tensor.shape[2], 2) for tensor in shared)
        out, state = chunk_simple_gla(
            q, k, x * step[..., None], rate * step, scale=1.0, output_final_state=True
        )
        return out, state.mT

    return run
