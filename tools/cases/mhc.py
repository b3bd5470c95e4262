"""mHC with four streams, 20 Sinkhorn rounds and trained-size weights."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fusion_backend.lowerings.mhc.functions import post_reference, pre_reference
from fusion_backend.testing import assert_accurate, in_float64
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


def post(y: torch.Tensor, x: torch.Tensor, post_mix: torch.Tensor, comb: torch.Tensor) -> torch.Tensor:
    """Multiply-and-sum, which Inductor makes one kernel of. With a `matmul` it is slower."""
    return post_reference(y, x, post_mix, comb)


def post_inputs(tokens: int, hidden: int) -> list[torch.Tensor]:
    x, y = (torch.randn(tokens, *n, hidden, device="cuda", dtype=torch.bfloat16) for n in ([STREAMS], []))
    return [
        y,
        x,
        torch.rand(tokens, STREAMS, 1, device="cuda"),
        torch.rand(tokens, STREAMS, STREAMS, device="cuda") / 2,
    ]


def check_post(result: torch.Tensor, inputs: Sequence[torch.Tensor]) -> None:
    head = [tensor[:512] for tensor in inputs]
    assert_accurate(result[:512], post(*head), in_float64(post, *head))


def post_then_pre(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
    x = post(*inputs[:4])
    return x, *pre(x, *inputs[4:])


def check_post_then_pre(result: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> None:
    check_post(result[0], inputs[:4])
    check_pre(result[1:], [result[0], *inputs[4:]])


def layer(x: torch.Tensor, *rest: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Pre and post, with the sublayer's input as a result and its output as an argument."""
    post_mix, comb, mixed = pre(x, *rest[:3])
    return post(rest[3], x, post_mix, comb), mixed


def layer_inputs(tokens: int, hidden: int) -> list[torch.Tensor]:
    """The arguments of `layer`, then the gradients of its results."""
    (y, x), (y_grad, x_grad) = post_inputs(tokens, hidden)[:2], post_inputs(tokens, hidden)[:2]
    return [x, *pre_inputs(1, hidden)[1:], y, x_grad, y_grad]


def with_backward(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs[:-2]]
        return torch.autograd.grad(function(*leaves), leaves, inputs[-2:])

    return run


def check_gradients(result: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> None:
    exact = with_backward(layer)(*(tensor.double() for tensor in inputs))
    assert_accurate(result, with_backward(layer)(*inputs), exact)


def _apart() -> Callable[..., Any]:
    options: dict[str, Any] = {"fusion.disable": ["mhc_post_pre"]}
    return torch.compile(lambda *inputs: post_then_pre(*inputs), backend="fusion", options=options)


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
    weight_bytes = ROWS * STREAMS * 4096 * 4
    yield Case(
        "mhc_post/8192x4096", post, functools.partial(post_inputs, 8192, 4096), check_post, 8192 * 4096 * 18
    )
    for tokens in (1, 64, 8192):
        yield Case(
            f"mhc_post_pre/{tokens}x4096",
            post_then_pre,
            functools.partial(lambda count: post_inputs(count, 4096) + pre_inputs(1, 4096)[1:], tokens),
            check_post_then_pre,
            moved_bytes=tokens * 4096 * 20 + weight_bytes,
            others={"apart": Contender(_apart, ours=True)},
        )
    yield Case(
        "mhc_training/8192x4096",
        layer,
        functools.partial(layer_inputs, 8192, 4096),
        check_gradients,
        moved_bytes=8192 * 4096 * 74,  # forward and backward of both steps, each reading its inputs once
        runs=with_backward,
    )
