"""mHC with four streams, 20 Sinkhorn rounds and trained-size weights."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from fusion_backend import ops
from fusion_backend.lowerings.mhc import tiles
from fusion_backend.lowerings.mhc.functions import (
    gates_reference,
    post_reference,
    post_step,
    pre_reference,
    pre_step,
)
from fusion_backend.lowerings.mhc.pre import MhcPostPre
from fusion_backend.testing import assert_accurate, in_float64
from tools import peers
from tools.cases import Case, Contender, Search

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


def then_norm(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """With the norm that follows the mix in the `transformers` models."""
    *first, mixed = post_then_pre(*inputs[:-1])
    return *first, F.rms_norm(mixed.float(), mixed.shape[-1:], eps=1e-6).to(mixed.dtype) * inputs[-1]


def shifted(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The mix takes the gates of the sublayer before, and this step's go to the next."""
    x, (weight, scale, base, earlier) = post(*inputs[:4]), inputs[4:]
    gates = gates_reference(x, weight, scale, base, 1e-6, 1e-6, 1e-6, 2.0, 20)
    return x, *gates, (earlier[..., None] * x).sum(1).to(x.dtype)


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


def pre_op(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return ops.mhc_pre_big_fuse(*inputs, mhc_post_mult_value=2.0)  # type: ignore[arg-type,misc]


def layer_op(x: torch.Tensor, *rest: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    post_mix, comb, mixed = pre_op(x, *rest[:3])
    return ops.mhc_post(rest[3], x, post_mix, comb), mixed


def post_then_pre_op(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """No public function takes both steps, so this calls the op that the pattern builds."""
    y, x, post_mix, comb, *weights = inputs
    new, post_out, *rest = _post_pre(x.shape[2])(x, y, post_mix[..., 0], comb, *weights)
    return new, post_out[..., None], *rest


@functools.cache
def _post_pre(hidden: int) -> MhcPostPre:
    half, full = torch.bfloat16, torch.float32
    post: Any = post_step(STREAMS, hidden, half, half, full, full)
    pre: Any = pre_step(STREAMS, hidden, (half, full, full, full), False, None, 1e-6, 1e-6, 1e-6, 2.0, 20)
    return MhcPostPre.of(post, pre)


def pre_case(tokens: int, hidden: int) -> Case:
    return Case(
        f"mhc_pre/{tokens}x{hidden}",
        pre,
        functools.partial(pre_inputs, tokens, hidden),
        check_pre,
        moved_bytes=tokens * ((STREAMS + 1) * hidden * 2 + 20 * 4) + ROWS * STREAMS * hidden * 4,
        others={
            "FlashInfer": Contender(peers.flashinfer_pre),
        },
        op=pre_op,
    )


def post_case(tokens: int, hidden: int) -> Case:
    return Case(
        f"mhc_post/{tokens}x{hidden}",
        post,
        functools.partial(post_inputs, tokens, hidden),
        check_post,
        moved_bytes=tokens * hidden * 18,
        others={"FlashInfer": Contender(peers.flashinfer_post)},
        op=ops.mhc_post,
    )


def post_pre_case(tokens: int, hidden: int) -> Case:
    return Case(
        f"mhc_post_pre/{tokens}x{hidden}",
        post_then_pre,
        lambda: post_inputs(tokens, hidden) + pre_inputs(1, hidden)[1:],
        check_post_then_pre,
        moved_bytes=hidden * (tokens * 20 + ROWS * STREAMS * 4),
        others={
            "FlashInfer": Contender(peers.flashinfer_post_then_pre),
        },
        op=post_then_pre_op,
    )


def _post_pre_variant(
    name: str, function: Callable[..., Any], tokens: int, hidden: int, last_input: Callable[[], torch.Tensor]
) -> Case:
    """`function` takes the inputs of `post_then_pre`, and one more."""
    plain = post_pre_case(tokens, hidden)

    def check(result: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> None:
        assert_accurate(result, function(*inputs), in_float64(function, *inputs))

    return Case(
        f"{plain.name}/{name}", function, lambda: [*plain.inputs(), last_input()], check, plain.moved_bytes
    )


def then_norm_case(tokens: int, hidden: int) -> Case:
    gain = functools.partial(torch.randn, hidden, device="cuda", dtype=torch.bfloat16)
    return _post_pre_variant("norm", then_norm, tokens, hidden, gain)


def shifted_case(tokens: int, hidden: int) -> Case:
    earlier = functools.partial(torch.rand, tokens, STREAMS, device="cuda")
    return _post_pre_variant("shifted", shifted, tokens, hidden, earlier)


def training_case(tokens: int, hidden: int) -> Case:
    return Case(
        f"mhc_training/{tokens}x{hidden}",
        layer,
        functools.partial(layer_inputs, tokens, hidden),
        check_gradients,
        moved_bytes=tokens * hidden * 74,  # forward and backward of both steps, each reading its inputs once
        runs=with_backward,
        op=layer_op,
    )


def cases() -> Iterator[Case]:
    yield from (pre_case(tokens, hidden) for hidden in (4096, 7168) for tokens in (1, 128, 1010, 8192))
    yield from (post_case(tokens, 4096) for tokens in (1, 8192))
    yield from (post_pre_case(tokens, 4096) for tokens in (1, 64, 256, 1024, 8192))
    yield from (then_norm_case(tokens, 4096) for tokens in (1024, 8192))
    yield shifted_case(8192, 4096)
    yield training_case(8192, 4096)


def searches() -> Iterator[Search]:
    def both(make: Callable[[int, int], Case], tokens: int, other_tokens: int) -> list[Case]:
        return [make(tokens, 4096), make(other_tokens, 7168)]

    rows = {"rows": (1, 2, 4), "num_warps": (4, 8)}
    dots = {"depth": (64, 128), "num_stages": (3, 4, 5), "programs_per_multiprocessor": (1, 2, 3)}
    deep = {"depth": (64, 128, 256), "num_stages": (1, 3, 4, 5)}
    along = {"elements": (1024, 2048, 4096, 8192), "num_warps": (1, 2, 4)}
    few, short, middle, long, longest = tiles.PRODUCT
    yield Search(few, rows | {"depth": (1024, 2048, 4096)}, both(pre_case, 3, 1))
    yield Search(short, deep, both(pre_case, 8, 16))
    wider = {"tokens": (64, 128), "num_warps": (4, 8)}
    yield Search(middle, deep | {"most_splits": (64, 128)}, both(pre_case, 128, 128))
    yield Search(long, dots | wider, both(pre_case, 1010, 1500))
    yield Search(longest, dots | wider, both(pre_case, 8192, 4572))
    few, short = tiles.POST_PRODUCT
    yield Search(few, rows | {"depth": (256, 512, 1024)}, both(post_pre_case, 1, 3))
    yield Search(short, dots | {"tokens": (16, 32, 64), "depth": (32, 64)}, both(post_pre_case, 64, 16))
    runs = {"least_splits": (2, 4, 8, 16), "num_stages": (2, 3)}
    middle, longest = tiles.LONG_POST_PRODUCT
    yield Search(middle, runs | {"most_splits": (32, 64, 128)}, both(post_pre_case, 128, 512))
    yield Search(longest, runs, both(post_pre_case, 8192, 4572))
    finish = {"elements": (2048, 4096, 8192, 16384), "num_warps": (1, 2, 4), "gate_tokens": (1, 2, 4, 8)}
    yield Search(tiles.SHORT_FINISH, finish, both(pre_case, 128, 128))
    yield Search(tiles.FINISH, finish | {"gate_tokens": (4, 8)}, both(pre_case, 8192, 1010))
    yield Search(tiles.POST, along, both(post_case, 8192, 1010))
    training = [training_case(8192, 4096)]
    yield Search(tiles.POST_GRADIENT, along, training)
    yield Search(tiles.MIX_GRADIENT, along, training)
    yield Search(
        tiles.GRADIENT, {"tokens": (32, 64), "columns": (64, 128), "num_stages": (2, 3, 4)}, training
    )
