"""Whole calls of `generate`: greedy, after a prompt, with random weights. A time is that of one new token.

Inductor is what `generate` does by itself over a static cache. Ours is `hf.compile(model)`.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tools.cases import Case, Contender, formats, hybrids, invariant, models
from tools.tokens import MOST_TOKENS, Tokens

LLAMA_1B = {
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "tie_word_embeddings": True,
}
ENDLESS = {"use_cache": True, "eos_token_id": None}
CHECKED_TOKENS = 8


class Int4Linear(nn.Module):
    """Random weights of about `layer`'s size, as 4-bit codes with a scale for each 128."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        codes, scales, _ = formats.stored("int4", layer.weight.shape, 128, str(layer.weight.device))
        self.codes, self.scales = nn.Buffer(codes), nn.Buffer(scales * layer.weight.std())

    def forward(self, x: Tensor) -> Tensor:
        return formats.linear("int4", x, self.codes, self.scales, self.scales)


def _int4_llama(device: str, **settings: Any) -> Any:
    model = invariant.llama(device, **LLAMA_1B | settings)
    for name, layer in [*model.model.layers.named_modules()]:
        if isinstance(layer, nn.Linear):
            model.model.layers.set_submodule(name, Int4Linear(layer))
    return model


MODELS: dict[str, Callable[..., Any]] = {
    "llama": lambda device, **own: invariant.llama(device, **LLAMA_1B | own),
    "llama-int4": _int4_llama,
    "qwen3-moe": lambda device, **own: models.model(
        "qwen3-moe", device, **{"num_hidden_layers": 6, "head_dim": 128} | own
    ),
    "qwen3.5": lambda device, **own: hybrids.model("qwen3.5", device, **{"num_hidden_layers": 8} | own),
}


def inputs(name: str, batch: int, tokens: int, device: str = "cuda", **settings: Any) -> list[Any]:
    model = MODELS[name](device, **ENDLESS | settings).eval().requires_grad_(False)
    return [model, torch.randint(1, model.config.vocab_size, (batch, tokens), device=device)]


class Generate:
    """Calls `generate` on a twin of the model that it is first given, so that contenders share only weights."""

    def __init__(self, compiles: bool = False, is_static: bool = True, **settings: Any) -> None:
        """With `compiles`, the twin is given to `hf.compile`. `settings` are those of `generate`."""
        self._compiles, self._is_static, self._settings = compiles, is_static, settings
        self.model: Any = None
        self.cache: Any = None

    def __call__(self, model: Any, prompt: Tensor) -> list[Tensor]:
        """The whole text, and the logits behind each new token."""
        if self.model is None:
            self._prepare(model, prompt)
        output = self.tokens(prompt, CHECKED_TOKENS, output_logits=True, return_dict_in_generate=True)
        return [output.sequences, torch.stack(output.logits, 1)]

    def tokens(self, prompt: Tensor, count: int, **settings: Any) -> Any:
        if self.cache is not None:
            self.cache.reset()
        settings |= self._settings | {"max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
        return self.model.generate(prompt, attention_mask=torch.ones_like(prompt), **settings)

    def _prepare(self, model: Any, prompt: Tensor) -> None:
        from transformers import StaticCache

        from fusion_backend import hf

        self.model = copy.deepcopy(model, {id(weight): weight for weight in _weights(model)})
        if self._compiles:
            hf.compile(self.model)
        if self._is_static:
            self.cache = StaticCache(model.config, prompt.shape[1] + MOST_TOKENS)
            is_renamed = "cache" in inspect.signature(model.forward).parameters
            self._settings["cache" if is_renamed else "past_key_values"] = self.cache


def _weights(module: nn.Module) -> Iterator[Tensor]:
    return itertools.chain(module.parameters(), module.buffers())


@contextlib.contextmanager
def _in_float32(model: Any) -> Iterator[None]:
    """Widens each part only while it runs: all the experts at once would fill the GPU."""
    narrow: list[tuple[Tensor, Tensor]] = []

    def widen(part: nn.Module, _: Any) -> None:
        narrow[:] = [(weight, weight.data) for weight in _weights(part) if weight.is_floating_point()]
        for weight, data in narrow:
            weight.data = data.float()

    def restore(*_: Any) -> None:
        for weight, data in narrow:
            weight.data = data

    with contextlib.ExitStack() as hooks:
        for part in (model.model.embed_tokens, *model.model.layers, model.model.norm, model.lm_head):
            hooks.enter_context(part.register_forward_pre_hook(widen))
            hooks.enter_context(part.register_forward_hook(restore, always_call=True))
        yield


def check(result: Sequence[Tensor], given: Sequence[Any]) -> None:
    """Against one float32 pass over the same text, by the norm of the error."""
    (text, logits), model = result, given[0]
    run = functools.partial(model, text[:, :-1], use_cache=False, logits_to_keep=logits.shape[1])
    with _in_float32(model):
        oracle = run().logits
    error, baseline = (logits - oracle).norm(), (run().logits - oracle).norm()
    assert error <= 2 * baseline, f"off by {error:.3g}; eager by {baseline:.3g}"


class _Generation(Case):
    def contenders(self) -> dict[str, Contender]:
        return dict(self.others)


def _case(name: str, batch: int, tokens: int = 512, is_static: bool = True) -> Case:
    others = {
        "fusion": Contender(lambda: Generate(compiles=True, is_static=is_static), ours=True),
        "inductor" if is_static else "eager": Contender(lambda: Generate(is_static=is_static)),
    }
    return _Generation(
        f"generate/{name}/{batch}" + "/default_cache" * (not is_static),
        Generate(disable_compile=True),
        functools.partial(inputs, name, batch, tokens),
        check,
        moved_bytes=0,
        others=others,
        is_captured=False,
        timer=Tokens,
    )


def cases() -> Iterator[Case]:
    yield _case("llama", 1)
    yield _case("llama", 1, is_static=False)
    yield _case("llama", 32)
    yield _case("llama-int4", 1)
    yield _case("qwen3-moe", 1)
    yield _case("qwen3-moe", 32, tokens=128)
    yield _case("qwen3.5", 1)
