"""Whole calls of `generate`: greedy, after a prompt, with random weights. A time is that of one new token.

Inductor is what `generate` does by itself over a static cache. Ours is `hf.compile(model)`.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tools import results, routes
from tools.cases import Case, Contender, formats, models
from tools.tokens import MOST_TOKENS, Tokens

# One of `models.MODELS`, and the sizes that differ from its own.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama-1b", {}),
    "llama-int4": ("llama-1b", {}),
    "qwen3-moe": ("qwen3-moe", {"num_hidden_layers": 6, "head_dim": 128}),
    "qwen3.5": ("qwen3.5", {"num_hidden_layers": 8}),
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


def inputs(name: str, batch: int, tokens: int, device: str = "cuda", **sizes: Any) -> list[Any]:
    base, own = MODELS[name]
    model = models.model(base, device, **ENDLESS | own | sizes).eval().requires_grad_(False)
    for path, layer in [*model.model.layers.named_modules()]:
        if name.endswith("int4") and isinstance(layer, nn.Linear):
            model.model.layers.set_submodule(path, Int4Linear(layer))
    return [model, torch.randint(1, model.config.vocab_size, (batch, tokens), device=device)]


class Generate:
    """Calls `generate` on a twin, with `settings`, of the model that it is first given."""

    def __init__(self, settings: Sequence[routes.Setting] = (), is_static: bool = True) -> None:
        self._settings, self._is_static = settings, is_static
        self._model: Any = None
        self._caches: dict[str, Any] = {}  # the static cache, under the name of its argument

    def __call__(self, model: Any, prompt: Tensor) -> list[Tensor]:
        """The whole text, and the logits behind each new token."""
        if self._model is None:
            self._prepare(model, prompt)
        output = self.tokens(prompt, CHECKED_TOKENS, output_logits=True, return_dict_in_generate=True)
        return [output.sequences, torch.stack(output.logits, 1)]

    def tokens(self, prompt: Tensor, count: int, **arguments: Any) -> Any:
        for cache in self._caches.values():
            cache.reset()
        arguments |= self._caches | {"max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
        return self._model.generate(prompt, attention_mask=torch.ones_like(prompt), **arguments)

    def _prepare(self, model: Any, prompt: Tensor) -> None:
        from transformers import StaticCache

        self._model = routes.twin(model, self._settings)
        if self._is_static:
            name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
            self._caches[name] = StaticCache(model.config, prompt.shape[1] + MOST_TOKENS)


def check(result: Sequence[Tensor], given: Sequence[Any]) -> None:
    """Against one pass over the same text."""
    text, logits = result

    def score(model: Any, ids: Tensor) -> Tensor:
        return model(ids, use_cache=False, logits_to_keep=logits.shape[1]).logits

    models.check(score, logits, [given[0], text[:, :-1]])


def _case(name: str, batch: int, tokens: int = 512, is_static: bool = True) -> Case:
    settings = {"fusion": [routes.fusion()], "inductor" if is_static else "eager": []}
    if "FLA" in models.MODELS[MODELS[name][0]].peers:
        settings["FLA"] = [routes.fla("generate")]
    if name == "qwen3-moe":
        settings["inductor, grouped"] = [routes.grouped_experts]
    return Case(
        f"generate/{name}/{batch}" + "/default_cache" * (not is_static),
        Generate(is_static=False),
        functools.partial(inputs, name, batch, tokens),
        check,
        moved_bytes=0,
        others={
            who: Contender(functools.partial(Generate, own, is_static), ours=results.is_ours(who))
            for who, own in settings.items()
        },
        is_captured=False,
        timer=Tokens,
        has_inductor=False,
        is_model=True,
    )


def cases() -> Iterator[Case]:
    yield _case("llama", 1)
    yield _case("llama", 1, is_static=False)
    yield _case("llama", 32)
    yield _case("llama", 256, tokens=128)
    yield _case("llama-int4", 1)
    yield _case("qwen3-moe", 1)
    yield _case("qwen3-moe", 32, tokens=128)
    yield _case("qwen3.5", 1)
