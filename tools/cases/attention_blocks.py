"""Causal attention over many queries in bfloat16, spelt out as in `transformers`: forward, and with its backward."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusion_backend.lowerings.attention import tiles
from fusion_backend.testing import assert_accurate, in_float64
from tools.cases import Case, Contender, Search


@dataclass(frozen=True)
class Block:
    batch: int
    heads: int
    cache_heads: int
    tokens: int
    size: int
    sinks: bool = False
    window: int | None = None
    cap: float | None = None
    dtype: torch.dtype = torch.bfloat16

    def inputs(self) -> list[Tensor]:
        counts = (self.heads, self.cache_heads, self.cache_heads)
        shapes = [(self.batch, heads, self.tokens, self.size) for heads in counts] + [
            (self.heads,)
        ] * self.sinks
        return [torch.randn(shape, device="cuda", dtype=self.dtype) for shape in shapes]

    def allows(self, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key > query - self.window) if self.window else key <= query

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        scores = q @ repeated(k, q).mT * self.size**-0.5
        scores = torch.tanh(scores / self.cap) * self.cap if self.cap else scores
        positions = torch.arange(self.tokens, device=q.device)
        scores = scores.masked_fill(~self.allows(positions[:, None], positions), -torch.inf)
        if sinks is None:
            return scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ repeated(v, q)
        scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(*q.shape[:3], 1)], -1)
        return (scores - scores.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ repeated(v, q)

    def flex(self) -> Callable[..., Tensor]:
        """FlexAttention with a block mask made beforehand, and sinks from the logsumexp."""
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        mask = create_block_mask(lambda b, h, i, j: self.allows(i, j), None, None, self.tokens, self.tokens)
        cap = self.cap
        settings: dict[str, Any] = {"block_mask": mask, "enable_gqa": True}
        if cap:
            settings["score_mod"] = lambda score, *_: torch.tanh(score / cap) * cap
        if self.size > 256:  # Its own tiles do not fit in shared memory.
            backward = dict.fromkeys(("BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2"), 32)
            settings["kernel_options"] = {
                "BLOCK_M": 64,
                "BLOCK_N": 32,
                "num_stages": 1,
                "num_warps": 8,
                **backward,
            }

        def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Any:
            if sinks is None:
                return flex_attention(q, k, v, **settings)
            both: Any = flex_attention(q, k, v, return_lse=True, **settings)
            out, total = both
            return (out * torch.sigmoid(total - sinks[:, None])[..., None]).to(q.dtype)

        return torch.compile(attend, dynamic=False)

    @property
    def flops(self) -> int:
        pairs = sum(min(at + 1, self.window or self.tokens) for at in range(self.tokens))
        return 4 * self.batch * self.heads * self.size * pairs

    @property
    def moved_bytes(self) -> int:
        return (
            2 * self.dtype.itemsize * self.batch * (self.heads + self.cache_heads) * self.tokens * self.size
        )


BLOCKS = {
    "sinks": Block(1, 64, 8, 4096, 64, sinks=True),
    "window": Block(1, 64, 8, 4096, 64, sinks=True, window=128),
    "wide": Block(2, 64, 1, 2048, 512, sinks=True, window=128),
    "cap": Block(1, 16, 8, 4096, 256, cap=50.0),
    "plain": Block(1, 32, 8, 4096, 128),
}
PADDED = Block(4, 32, 8, 2048, 128)


def repeated(t: Tensor, q: Tensor) -> Tensor:
    b, h, s, d = t.shape
    return t[:, :, None].expand(b, h, q.shape[1] // h, s, d).reshape(b, -1, s, d)


def library(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def with_repeated_heads(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    keys, values = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    return F.scaled_dot_product_attention(q, keys, values, is_causal=True)


def padded(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, repeated(k, q), repeated(v, q), mask)


def padded_inputs() -> list[Tensor]:
    """The samples have 0, 100, 200 and 300 tokens of padding on the left."""
    positions = torch.arange(PADDED.tokens, device="cuda")
    starts = 100 * torch.arange(PADDED.batch, device="cuda").view(-1, 1, 1, 1)
    causal = positions <= positions[:, None]
    return [*PADDED.inputs(), causal & (positions >= starts) | (positions == positions[:, None])]


def with_gradients(function: Callable[..., Tensor]) -> Callable[..., Any]:
    """The query serves as the gradient of the result."""

    def run(*inputs: Tensor) -> list[Tensor]:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        out = function(*leaves)
        return [out.detach(), *torch.autograd.grad(out, leaves, inputs[0])]

    return run


def check(function: Callable[..., Any], result: Any, inputs: Sequence[Tensor]) -> None:
    """On the last cache head, or on the last sample: float64 scores for all would not fit."""
    group, batch = inputs[0].shape[1] // inputs[1].shape[1], len(inputs[0])

    def part(tensor: Tensor) -> Tensor:
        if tensor.dim() == 1:
            return tensor[-group:]
        return tensor[-1:, -group:] if tensor.shape[1] == inputs[0].shape[1] else tensor[-1:, -1:]

    results, own = [result] if isinstance(result, Tensor) else result, [*map(part, inputs)]
    count = len(results) if batch == 1 else 4  # A sink's gradient sums over the samples.
    eager, oracle = (
        [r] if isinstance(r, Tensor) else r for r in (function(*own), in_float64(function, *own))
    )
    assert_accurate([*map(part, results)][:count], eager[:count], oracle[:count])


def _flex(block: Block, runs: Callable[..., Any]) -> Callable[..., Any]:
    return runs(block.flex())


def _library(block: Block, runs: Callable[..., Any]) -> Contender:
    """SDPA at the block's sizes, with no sinks, cap or padding."""
    plain = dataclasses.replace(block, sinks=False, cap=None)
    return Contender(
        functools.partial(runs, library), plain.inputs, check=functools.partial(check, runs(plain))
    )


def _case(name: str, block: Block, trains: bool) -> Case:
    runs: Callable[..., Any] = with_gradients if trains else lambda run: run
    others = {"FlexAttention": Contender(functools.partial(_flex, block, runs))}
    if not block.window:
        others["cuDNN"] = _library(block, runs)
    return Case(
        f"attention/{name}{'/training' * trains}",
        block.__call__,
        block.inputs,
        functools.partial(check, runs(block)),
        moved_bytes=block.moved_bytes * (3 if trains else 1),
        flops=int(block.flops * (3.5 if trains else 1)),
        others=others,
        runs=runs,
    )


def cases() -> Iterator[Case]:
    yield from (_case(name, block, trains) for name, block in BLOCKS.items() for trains in (False, True))
    for name, function, block, inputs in (
        ("padded", padded, PADDED, padded_inputs),
        ("repeated", with_repeated_heads, BLOCKS["plain"], BLOCKS["plain"].inputs),
    ):
        others = {"cuDNN": _library(block, lambda run: run)}
        checked = functools.partial(check, function)
        yield Case(
            f"attention/{name}", function, inputs, checked, block.moved_bytes, block.flops, others=others
        )


def searches() -> Iterator[Search]:
    """Each row is judged at its width, with all earlier keys and with a window. Without sinks, cuDNN might take it."""
    choices = {
        "held": (16, 32, 64, 128),
        "step": (16, 32, 64, 128),
        "num_warps": (4, 8),
        "num_stages": (1, 2, 3, 4),
    }
    for table in (tiles.FORWARD, tiles.QUERY_GRADIENTS, tiles.KEY_GRADIENTS, tiles.VALUE_GRADIENTS):
        for row in table.rows:
            size, dtype = (
                min(row.stored.widest, 512),
                {2: torch.bfloat16, 4: torch.float32}[row.stored.itemsize],
            )
            blocks = {
                name: Block(1, 32, 8, 2048, size, sinks=True, window=window, dtype=dtype)
                for name, window in (("causal", None), ("window", 128))
            }
            trains = table is not tiles.FORWARD
            yield Search(row, choices, [_case(name, block, trains) for name, block in blocks.items()])
