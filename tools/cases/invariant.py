"""Batch invariance: `log_softmax`, `mean`, and a Llama's decode step and prefill."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fusion_backend import ops
from fusion_backend.lowerings.invariant import tiles
from fusion_backend.testing import assert_accurate
from tools.cases import Case, Search

INVARIANT = {"fusion.batch_invariant": True}
LLAMA = {
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
    "vocab_size": 128256,
    "num_hidden_layers": 4,
}
CACHED, CAPACITY = 2048, 2112


def llama(device: str = "cuda", **sizes: int) -> Any:
    """In bfloat16, with the same random weights in every process."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA | sizes), dtype=torch.bfloat16)
    return model.eval().requires_grad_(False)


def cache_tensors(model: Any, batch: int, capacity: int) -> list[torch.Tensor]:
    """Random keys and values, for each layer in turn."""
    config = model.config
    shape = (batch, config.num_key_value_heads, capacity, config.head_dim)
    count = 2 * config.num_hidden_layers
    return [torch.randn(shape, device=model.device, dtype=model.dtype) for _ in range(count)]


def step(model: Any, ids: torch.Tensor, used: torch.Tensor, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """The logits of `ids`, which follow `used` tokens in a `StaticCache` made of `tensors`."""
    from transformers.cache_utils import StaticCache

    cache = StaticCache(model.config, tensors[0].shape[2])
    for layer, keys, values in zip(cache.layers, tensors[::2], tensors[1::2], strict=True):
        layer.keys, layer.values, layer.cumulative_length = keys, values, used.clone()
        layer.is_initialized, layer.device = True, keys.device
    return model(ids, past_key_values=cache, use_cache=True).logits


_shared_llama = functools.cache(llama)


def _model_inputs(batch: int, tokens: int, used: int) -> list[Any]:
    model = _shared_llama()
    ids = torch.randint(LLAMA["vocab_size"], (batch, tokens), device="cuda")
    return [model, ids, torch.tensor(used, device="cuda"), cache_tensors(model, batch, CAPACITY)]


def _check_model(result: torch.Tensor, inputs: Sequence[Any]) -> None:
    """On the first sample's last tokens, against float32: a float64 model would be too slow to be checked."""
    model, ids, used, tensors = inputs
    runs = [(model, model.dtype), (copy.deepcopy(model).float(), torch.float32)]
    eager, oracle = (
        step(m, ids[:1], used, [t[:1].to(d, copy=True) for t in tensors])[:, -8:] for m, d in runs
    )
    assert_accurate(result[:1, -8:], eager, oracle)


def _model_case(name: str, batch: int, tokens: int, used: int) -> Case:
    width, layers = LLAMA["hidden_size"], LLAMA["num_hidden_layers"]
    shared = width * LLAMA["num_key_value_heads"] // LLAMA["num_attention_heads"]
    weights = width * (
        layers * (2 * width + 2 * shared + 3 * LLAMA["intermediate_size"]) + LLAMA["vocab_size"]
    )
    return Case(
        f"invariant/llama/{name}",
        step,
        functools.partial(_model_inputs, batch, tokens, used),
        _check_model,
        moved_bytes=2
        * (weights + batch * (2 * layers * (used + tokens) * shared + tokens * LLAMA["vocab_size"])),
        flops=2 * batch * tokens * weights,
        options=INVARIANT,
    )


def _reduction_case(
    name: str, shape: Sequence[int], plain: Callable[..., Any], ours: Callable[..., Any], dim: int
) -> Case:
    def check(result: torch.Tensor, inputs: Sequence[torch.Tensor]) -> None:
        assert_accurate(result, plain(inputs[0], dim), plain(inputs[0].double(), dim))

    example = torch.empty(shape, device="meta")
    return Case(
        f"invariant/{name}",
        lambda x: plain(x, dim),
        lambda: [torch.randn(shape, device="cuda")],
        check,
        moved_bytes=4 * (example.numel() + plain(example, dim).numel()),
        options=INVARIANT,
        op=lambda x: ours(x, dim),
    )


def cases() -> Iterator[Case]:
    for rows, length in ((2048, 32000), (512, 128256), (1, 151936)):
        yield _reduction_case(
            f"log_softmax/{rows}x{length}", (rows, length), torch.log_softmax, ops.log_softmax, 1
        )
    for dim in range(3):
        yield _reduction_case(f"mean/dim{dim}", (8, 256, 768), torch.mean, ops.mean_dim, dim)
    yield _model_case("decode1", 1, 1, CACHED)
    yield _model_case("decode32", 32, 1, CACHED)
    yield _model_case("prefill", 1, CACHED, 0)


def searches() -> Iterator[Search]:
    def named(*names: str) -> list[Case]:
        return [case for case in cases() if case.name.removeprefix("invariant/") in names]

    shapes = {
        "fewest_elements": (512, 1024, 2048),
        "elements_per_warp": (1024, 2048),
        "strided_bytes": (32, 64),
    }
    yield Search(tiles.SUM, shapes, named("mean/dim0", "mean/dim1", "mean/dim2"))
    short = [
        _reduction_case(f"log_softmax/{length}", (8192, length), torch.log_softmax, ops.log_softmax, 1)
        for length in (256, 4096)
    ]
    yield Search(tiles.SOFTMAX, shapes, short)
    ahead = {
        "elements_per_warp": (1024, 2048),
        "prefetch_bytes": [megabytes << 20 for megabytes in range(6, 15)],
    }
    yield Search(tiles.SOFTMAX_WIDEST, ahead, named("log_softmax/2048x32000"))
    yield Search(tiles.SOFTMAX_CHUNKS, ahead, named("log_softmax/512x128256"))
