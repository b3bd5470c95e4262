"""Unedited `transformers` models with linear attention or state-space layers, and random bfloat16 weights."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from fusion_backend import offers
from tools.cases import Case, Contender, models
from tools.cases.invariant import INVARIANT

COMMON = {"vocab_size": 8192, "use_cache": False, "pad_token_id": None}
QWEN = {
    "hidden_size": 2048, "num_attention_heads": 8, "num_key_value_heads": 2, "intermediate_size": 6144,
    "linear_num_value_heads": 16, "num_hidden_layers": 4,
}  # fmt: skip
KIMI = {
    "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "mlp_layer_types": ["dense"] * 2,
}  # fmt: skip
HYBRIDS: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3.5": ("Qwen3_5ForCausalLM", QWEN),
    "kimi-linear": ("KimiLinearForCausalLM", KIMI),
    "nemotron-h": ("NemotronHForCausalLM", {"layers_block_type": ["mamba", "mlp"]}),
}
# The model's function, and flash-linear-attention's module and function for it.
FLA = {
    "qwen3.5": ("torch_chunk_gated_delta_rule", "gated_delta_rule", "chunk_gated_delta_rule"),
    "kimi-linear": ("chunk_kimi_delta_attention", "kda", "chunk_kda"),
}


def _class(name: str) -> Any:
    """With the model's own PyTorch code: `transformers` would pick up flash-linear-attention as it is imported."""
    import transformers

    hidden = {} if "fla" in sys.modules else {"fla": None}
    sys.modules.update(hidden)  # type: ignore[arg-type]
    try:
        return getattr(transformers, HYBRIDS[name][0])
    finally:
        for package in hidden:
            del sys.modules[package]


def model(name: str, device: str = "cuda", **settings: Any) -> Any:
    kind, own = _class(name), HYBRIDS[name][1]
    torch.manual_seed(0)
    with torch.device(device):
        return kind._from_config(kind.config_class(**COMMON | own | settings), dtype=torch.bfloat16)


def _taking_functions(function: Callable[..., Any], options: Any = None) -> Callable[..., Any]:
    """As `hf.compile` compiles a model, which here the other contenders share."""
    from fusion_backend.hf import recurrences

    compiled = torch.compile(function, backend="fusion", dynamic=False, options=options)
    return offers.offering(recurrences.pattern_for)(compiled)


def _with_fla(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Under Inductor, with flash-linear-attention's function in place of the model's own."""
    (own, module, theirs), modelling = FLA[name], sys.modules[_class(name).__module__]
    kernel = getattr(importlib.import_module(f"fla.ops.{module}"), theirs)
    compiled = torch.compile(function, dynamic=False)
    return mock.patch.object(modelling, own, kernel)(compiled)


class _Hybrid(Case):
    """Inductor alone unrolls the delta rule, and takes five minutes or more to compile it."""

    def contenders(self) -> dict[str, Contender]:
        found = super().contenders()
        has_peer = bool(found.keys() & {"FLA", "no option"})
        return {who: own for who, own in found.items() if who != "inductor" or not has_peer}


def _inputs(name: str, batch: int, tokens: int, trains: bool) -> list[Any]:
    own = model(name).train(trains).requires_grad_(trains)
    return [own, torch.randint(1, own.config.vocab_size, (batch, tokens), device="cuda")]


def _case(name: str, batch: int, tokens: int, trains: bool = False) -> Case:
    function, runs = (models.loss, models.with_gradients) if trains else (models.logits, lambda run: run)
    others = {"fusion": Contender(lambda: runs(_taking_functions(function)), ours=True)}
    if name in FLA:
        others["FLA"] = Contender(lambda: runs(_with_fla(function, name)))
    return _Hybrid(
        f"model/{name}/{'training' if trains else 'prefill'}",
        function,
        functools.partial(_inputs, name, batch, tokens, trains),
        functools.partial(models.check, runs(function)),
        moved_bytes=0,
        others=others,
        runs=runs,
        is_captured=False,
    )


def _invariant(case: Case) -> Case:
    """`case` under batch invariance, with our time without the option as a contender."""
    ours = Contender(lambda: case.runs(_taking_functions(case.function, INVARIANT)), ours=True)
    folder, _, name = case.name.rpartition("/")
    others = {"fusion": ours, "no option": Contender(case.others["fusion"].make)}
    return dataclasses.replace(case, name=f"{folder}/invariant_{name}", others=others)


def cases() -> Iterator[Case]:
    yield _case("qwen3.5", 1, 4096)
    yield (training := _case("qwen3.5", 2, 2048, trains=True))
    yield _invariant(training)
    yield _case("kimi-linear", 1, 2048)
    yield _case("nemotron-h", 1, 1024)
