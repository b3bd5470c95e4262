"""The recurrences of Qwen3.5, Kimi Linear and Nemotron-H alone, as `transformers` writes them."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import fusion_backend
from fusion_backend.lowerings.recurrence import tiles
from fusion_backend.lowerings.recurrence.functions import recurrence
from fusion_backend.testing import in_float64
from tools import peers
from tools.cases import Case, Contender, Search

SIZE = 128  # of a key
CHECKED_SHARE = 8  # One in so many heads is compared with float64.
NORMED = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}

Function = Callable[..., Any]


def _written(model: str, name: str) -> Function:
    """Without the wrapper that would call an installed kernel."""
    module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    return inspect.unwrap(getattr(module, name))


def _delta_inputs(batch: int, tokens: int, channel_decay: bool = False) -> list[Tensor]:
    q, k, v = torch.randn(3, batch, tokens, 32, SIZE, device="cuda", dtype=torch.bfloat16)
    decay = -0.4 * torch.rand(v.shape[: 3 + channel_decay], device="cuda") ** 3
    return [q, k, v, decay, torch.rand_like(v[..., 0])]


def _delta_op(*inputs: Any) -> Any:
    return recurrence(*inputs, delta_rule=True, scale=SIZE**-0.5, query_epsilon=1e-6, key_epsilon=1e-6)


def _mamba_inputs(batch: int, tokens: int) -> list[Tensor]:
    x = torch.randn(batch, tokens, 128, 64, device="cuda", dtype=torch.bfloat16)
    writes, reads = torch.randn(2, batch, tokens, 8, SIZE, device="cuda", dtype=torch.bfloat16)
    return [x, torch.rand_like(x[..., 0]), -0.4 * torch.rand(128, device="cuda") ** 3, writes, reads]


def _mamba_op(x: Tensor, step: Tensor, rate: Tensor, writes: Tensor, reads: Tensor) -> Any:
    out, state = recurrence(reads, writes, x, rate * step, step, out_dtype=torch.float32)
    return out, state.mT


@dataclass(frozen=True)
class Kind:
    place: tuple[str, str]  # the model and the name of its function
    keywords: dict[str, Any]
    inputs: Callable[[int, int], list[Tensor]]
    op: Function
    peer: Callable[[], Function]
    token_bytes: int  # of the inputs and the result

    def call(self, wrap: Callable[[Function], Function] = lambda function: function) -> Function:
        function, keywords = wrap(_written(*self.place)), self.keywords
        return lambda *inputs: function(*inputs, **keywords)


KINDS = {
    "gated_delta": Kind(
        ("qwen3_5", "torch_chunk_gated_delta_rule"),
        NORMED,
        _delta_inputs,
        _delta_op,
        functools.partial(peers.fla_delta_rule, "gated_delta_rule"),
        token_bytes=32 * SIZE * 8,
    ),
    "kda": Kind(
        ("kimi_linear", "chunk_kimi_delta_attention"),
        NORMED,
        functools.partial(_delta_inputs, channel_decay=True),
        _delta_op,
        functools.partial(peers.fla_delta_rule, "kda"),
        token_bytes=32 * SIZE * 12,
    ),
    "mamba": Kind(
        ("nemotron_h", "mamba2_chunk_scan"),
        {"chunk_size": 128, "return_final_states": True},
        _mamba_inputs,
        _mamba_op,
        peers.fla_mamba,
        token_bytes=128 * 64 * 6 + 8 * SIZE * 4,
    ),
}


def with_gradients(function: Function) -> Function:
    """The gradient of each input. The last tensor is that of the result."""

    def run(*inputs: Tensor) -> tuple[Tensor, ...]:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs[:-1]]
        return torch.autograd.grad(function(*leaves)[0], leaves, inputs[-1])

    return run


def _first_heads(tensor: Tensor, dim: int = 2) -> Tensor:
    return tensor.chunk(CHECKED_SHARE, min(dim, tensor.dim() - 1))[0]


def _check(function: Function, result: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    """Within 0.6% of float64, in norm."""
    expected = in_float64(function, *map(_first_heads, inputs))
    is_forward = len(result) == 2
    for at, (found, exact) in enumerate(zip(result, expected, strict=True)):
        error = (_first_heads(found, 1 if is_forward and at else 2) - exact).norm() / exact.norm()
        assert error <= 0.006, f"result {at} is off by {error:.2%}"


def _case(name: str, batch: int, tokens: int, trains: bool = False) -> Case:
    kind = KINDS[name]
    runs: Function = with_gradients if trains else lambda run: run

    def function(*inputs: Tensor) -> Any:
        return kind.call()(*inputs)

    def inputs() -> list[Tensor]:
        tensors = kind.inputs(batch, tokens)
        return [*tensors, torch.randn_like(tensors[2])] if trains else tensors

    def ours() -> Function:
        return runs(torch.compile(kind.call(fusion_backend.recurrence), backend="fusion", dynamic=False))

    return Case(
        f"recurrence/{name}/{batch}x{tokens}{'/training' * trains}",
        function,
        inputs,
        functools.partial(_check, runs(function)),
        moved_bytes=batch * tokens * kind.token_bytes * (2 if trains else 1),
        others={
            "fusion": Contender(ours, ours=True),
            "FLA": Contender(lambda: runs(kind.peer()), is_slow=trains),
        },
        runs=runs,
        is_captured=False,
        op=kind.op,
        has_inductor=False,  # It would unroll the loop over chunks.
    )


def cases() -> Iterator[Case]:
    yield _case("gated_delta", 1, 8192)
    yield _case("gated_delta", 8, 2048)
    yield _case("gated_delta", 1, 8192, trains=True)
    yield _case("kda", 1, 4096)
    yield _case("kda", 1, 2048, trains=True)
    yield _case("mamba", 1, 2048)


def searches() -> Iterator[Search]:
    loads = {"num_stages": (1, 2, 3), "descriptors": (False, True)}
    blocks = {"keys": (64, 128), "values": (64, 128), **loads}
    yield Search(tiles.HOPPER["scan"], loads, [_case("gated_delta", 1, 8192), _case("mamba", 1, 2048)])
    for decay, name, tokens in (("head", "gated_delta", 8192), ("channel", "kda", 2048)):
        yield Search(tiles.HOPPER[f"{decay}_chunks"], loads, [_case(name, 1, tokens)])
        yield Search(tiles.HOPPER[f"{decay}_gradients"], blocks, [_case(name, 1, tokens, trains=True)])
