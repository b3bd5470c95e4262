"""Unedited `transformers` models of one or two layers, with random bfloat16 weights and their default attention."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tools.cases import Case, Contender
from tools.cases.invariant import INVARIANT, cache_tensors, llama, step

TWO_LAYERS = {"num_hidden_layers": 2, "vocab_size": 8192, "use_cache": False, "pad_token_id": None}
V4 = {"n_routed_experts": 8, "layer_types": ["sliding_attention"] * 2, "mlp_layer_types": ["moe"] * 2}
QWEN3 = {
    "hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 8, "intermediate_size": 6144,
    "vocab_size": 151936,
}  # fmt: skip
V32 = {
    "num_hidden_layers": 1, "mlp_layer_types": ["dense"], "num_attention_heads": 64, "num_key_value_heads": 64,
}  # fmt: skip
NO_DROPOUT = dict.fromkeys(("attention_probs_dropout_prob", "hidden_dropout_prob"), 0.0)
EAGER = {"attn_implementation": "eager"}
# The class of the model, and what differs from its configuration's defaults.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "v4": ("DeepseekV4ForCausalLM", TWO_LAYERS | V4),
    "v3.2": ("DeepseekV32ForCausalLM", TWO_LAYERS | V32),
    "gpt-oss": ("GptOssForCausalLM", TWO_LAYERS | {"num_local_experts": 8}),
    "qwen3": ("Qwen3ForCausalLM", TWO_LAYERS | QWEN3),
    "qwen3-moe": ("Qwen3MoeForCausalLM", TWO_LAYERS),
    "gemma2": ("Gemma2ForCausalLM", TWO_LAYERS | EAGER),
    "gpt2": ("GPT2LMHeadModel", TWO_LAYERS | EAGER | {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}),
    "bert": ("BertForMaskedLM", TWO_LAYERS | EAGER | NO_DROPOUT | {"pad_token_id": 0}),
    "vit": ("ViTForImageClassification", {"num_hidden_layers": 2, "num_labels": 1000} | EAGER),
}


def model(name: str, device: str = "cuda", **settings: Any) -> Any:
    import transformers

    kind, own = getattr(transformers, MODELS[name][0]), MODELS[name][1]
    torch.manual_seed(0)
    with torch.device(device):
        return kind._from_config(kind.config_class(**own | settings), dtype=torch.bfloat16)


def logits(model: Any, inputs: Tensor) -> Tensor:
    return model(inputs).logits


def loss(model: Any, inputs: Tensor) -> Tensor:
    labels = torch.arange(len(inputs), device=inputs.device) if inputs.is_floating_point() else inputs
    return model(inputs, labels=labels).loss


def with_gradients(function: Callable[..., Tensor]) -> Callable[..., Any]:
    """Computes every gradient. Returns those of the last layer's attention."""

    def run(model: Any, inputs: Tensor) -> list[Tensor]:
        names, parameters = zip(*model.named_parameters(), strict=True)
        found = torch.autograd.grad(function(model, inputs), parameters, materialize_grads=True)
        return [
            g for name, g in zip(names, found, strict=True) if ".1." in name and "att" in name and g.dim() > 1
        ]

    return run


def check(function: Callable[..., Any], result: Any, inputs: Sequence[Any]) -> None:
    """Against float32, and by the norm of the error: in any bfloat16 run a few tokens choose other experts."""
    model, *rest = inputs
    wide = [t.float() if isinstance(t, Tensor) and t.is_floating_point() else t for t in rest]
    wide = [[t.float() for t in own] if isinstance(own, list) else own for own in wide]
    found = (result, function(model, *rest), function(copy.deepcopy(model).float(), *wide))
    for ours, eager, oracle in zip(*([r] if isinstance(r, Tensor) else r for r in found), strict=True):
        error, baseline = (ours - oracle).norm(), (eager - oracle).norm()
        assert error <= 2 * baseline, f"off by {error:.3g}; eager by {baseline:.3g}"


def _inputs(name: str, batch: int, tokens: int, trains: bool, **settings: Any) -> list[Any]:
    own = model(name, **settings).train(trains).requires_grad_(trains)
    if name == "vit":
        return [own, torch.randn(batch, 3, 224, 224, device="cuda", dtype=torch.bfloat16)]
    return [own, torch.randint(1, own.config.vocab_size, (batch, tokens), device="cuda")]


def _case(name: str, batch: int, tokens: int, trains: bool = False, **settings: Any) -> Case:
    function, runs = (loss, with_gradients) if trains else (logits, lambda run: run)
    return Case(
        f"model/{name}/{'training' if trains else 'prefill'}",
        function,
        functools.partial(_inputs, name, batch, tokens, trains, **settings),
        functools.partial(check, runs(function)),
        moved_bytes=0,
        runs=runs,
        is_captured=False,
        repeats=not (trains and name in ("v4", "gpt-oss")),
    )


def _decode_inputs(batch: int, used: int, capacity: int) -> list[Any]:
    own = llama(num_hidden_layers=2, vocab_size=32000)
    ids = torch.randint(32000, (batch, 1), device="cuda")
    return [own, ids, torch.tensor(used, device="cuda"), cache_tensors(own, batch, capacity)]


def _invariant(case: Case) -> Case:
    """`case` under batch invariance, with our time without the option as a contender."""
    folder, _, name = case.name.rpartition("/")
    others = {"no option": Contender(case.contenders()["fusion"].make)}
    return dataclasses.replace(case, name=f"{folder}/invariant_{name}", options=INVARIANT, others=others)


def cases() -> Iterator[Case]:
    yield _case("v4", 2, 2048)
    yield _case("v4", 2, 1024, trains=True)
    yield _case("v3.2", 1, 4096)
    for name, batch, tokens in (
        ("gpt-oss", 1, 4096),
        ("gemma2", 1, 4096),
        ("gpt2", 8, 1024),
        ("bert", 16, 512),
        ("vit", 64, 197),
    ):
        yield _case(name, batch, tokens)
        yield _case(name, batch, tokens, trains=True)
    yield _case("qwen3-moe", 2, 2048, head_dim=128)
    yield _case("qwen3-moe", 4, 2048, trains=True, head_dim=128)
    for name in ("qwen3", "qwen3-moe"):
        yield _invariant(_case(name, 4, 2048))
        yield _invariant(_case(name, 4, 2048, trains=True))
    yield _invariant(_case("gpt-oss", 1, 4096))
    for batch, used, capacity in ((1, 8192, 32768), (16, 4096, 4200)):
        inputs = functools.partial(_decode_inputs, batch, used, capacity)
        case = Case(
            f"model/llama/decode{batch}", step, inputs, functools.partial(check, step), 0, is_captured=False
        )
        yield from (case, _invariant(case))
