"""Prefill and training steps of unedited `transformers` models, with random bfloat16 weights."""

from __future__ import annotations

import copy
import dataclasses
import fnmatch
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tools import results, routes
from tools.cases import Case, Contender
from tools.cases.invariant import INVARIANT, cache_tensors, llama, step


class Model(NamedTuple):
    kind: str  # its class
    sizes: dict[str, Any]  # what differs from its configuration's defaults
    peers: tuple[str, ...] = ()  # those that support it


SMALL = {"num_hidden_layers": 2, "vocab_size": 8192, "use_cache": False, "pad_token_id": None}
EAGER = {"attn_implementation": "eager"}
FLEX, FLEX_AND_LIGER = ("FlexAttention",), ("FlexAttention", "Liger")

LLAMA = SMALL | {"num_key_value_heads": 8, "intermediate_size": 14336}
LLAMA_1B = LLAMA | {
    "num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 128256,
    "tie_word_embeddings": True,
}  # fmt: skip
QWEN = SMALL | {"hidden_size": 2048, "intermediate_size": 6144}
QWEN3 = QWEN | {"num_attention_heads": 16, "num_key_value_heads": 8, "vocab_size": 151936}
QWEN35 = QWEN | {
    "num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16,
}  # fmt: skip
KIMI = SMALL | {"layer_types": ["linear_attention", "full_attention"], "mlp_layer_types": ["dense"] * 2}
NEMOTRON = SMALL | {"layers_block_type": ["mamba", "mlp"]}
V32 = SMALL | {
    "num_hidden_layers": 1, "mlp_layer_types": ["dense"], "num_attention_heads": 64, "num_key_value_heads": 64,
}  # fmt: skip
V4 = SMALL | {"n_routed_experts": 8, "layer_types": ["sliding_attention"] * 2, "mlp_layer_types": ["moe"] * 2}
V4_COMPRESSED = V4 | {"layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"]}
GEMMA4 = SMALL | {"layer_types": ["sliding_attention", "full_attention"]}
GPT2 = SMALL | EAGER | {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}
BERT = SMALL | EAGER | {"attention_probs_dropout_prob": 0.0, "hidden_dropout_prob": 0.0, "pad_token_id": 0}
VIT = EAGER | {"num_hidden_layers": 2, "num_labels": 1000}

MODELS = {
    "llama-1b": Model("LlamaForCausalLM", LLAMA_1B, FLEX_AND_LIGER),
    "llama": Model("LlamaForCausalLM", LLAMA, FLEX_AND_LIGER),
    "qwen3": Model("Qwen3ForCausalLM", QWEN3, FLEX_AND_LIGER),
    "qwen3-moe": Model("Qwen3MoeForCausalLM", SMALL, FLEX_AND_LIGER),
    "qwen3.5": Model("Qwen3_5ForCausalLM", QWEN35, ("FLA",)),
    "kimi-linear": Model("KimiLinearForCausalLM", KIMI, ("FLA",)),
    "nemotron-h": Model("NemotronHForCausalLM", NEMOTRON),
    "gpt-oss": Model("GptOssForCausalLM", SMALL | {"num_local_experts": 8}, FLEX_AND_LIGER),
    "gpt-oss-32": Model("GptOssForCausalLM", SMALL | {"num_local_experts": 32}, FLEX_AND_LIGER),
    "v3.2": Model("DeepseekV32ForCausalLM", V32),
    "v4": Model("DeepseekV4ForCausalLM", V4, ("Liger",)),
    "v4-compressed": Model("DeepseekV4ForCausalLM", V4_COMPRESSED, ("Liger",)),
    "gemma2": Model("Gemma2ForCausalLM", SMALL | EAGER, FLEX_AND_LIGER),  # SDPA would drop its cap.
    "gemma4": Model("Gemma4ForCausalLM", GEMMA4, FLEX_AND_LIGER),
    "gpt2": Model("GPT2LMHeadModel", GPT2, ("SDPA",)),
    "bert": Model("BertForMaskedLM", BERT, ("SDPA", *FLEX)),
    "vit": Model("ViTForImageClassification", VIT, ("SDPA", *FLEX)),
}
LARGE_VOCABULARY = 100_000  # Above it, the ways to take the loss differ enough to be contenders.
# The contenders that take minutes to compile or to tune themselves, as shell patterns.
_SLOW = (
    "qwen3.5/prefill/inductor", "kimi-linear/prefill/inductor", "qwen3.5/training/*", "qwen3-moe/training/Liger",
    "llama-1b/training/fusion", "v4/training/fusion", "v4/training/inductor",
)  # fmt: skip


def model(name: str, device: str = "cuda", **settings: Any) -> Any:
    import transformers

    with routes.hidden("fla"):  # or it would take the place of the model's own code for every contender
        kind = getattr(transformers, MODELS[name].kind)
    torch.manual_seed(0)
    with torch.device(device):
        return kind._from_config(kind.config_class(**MODELS[name].sizes | settings), dtype=torch.bfloat16)


def logits(model: Any, inputs: Tensor) -> Tensor:
    return model(inputs).logits


def gradients(model: Any, inputs: Tensor) -> list[Tensor]:
    """A step as Trainer takes it, without the optimiser. Returns the gradients of the second layer's attention."""
    labels = torch.arange(len(inputs), device=inputs.device) if inputs.is_floating_point() else inputs
    try:
        model(inputs, labels=labels)["loss"].backward()
        named = model.named_parameters()
        return [p.grad for name, p in named if ".1." in name and "att" in name and p.dim() > 1]
    finally:
        model.zero_grad()


def check(function: Callable[..., Any], result: Any, inputs: Sequence[Any]) -> None:
    """Against float32, and by the norm of the error: in any bfloat16 run a few tokens choose other experts."""
    model, *rest = inputs
    wide = [t.float() if isinstance(t, Tensor) and t.is_floating_point() else t for t in rest]
    wide = [[t.float() for t in own] if isinstance(own, list) else own for own in wide]
    found = (result, function(model, *rest), function(copy.deepcopy(model).float(), *wide))
    for ours, eager, oracle in zip(*([r] if isinstance(r, Tensor) else r for r in found), strict=True):
        error, baseline = (ours - oracle).norm(), (eager - oracle).norm()
        assert error <= 2 * baseline, f"off by {error:.3g}; eager by {baseline:.3g}"


def _inputs(
    name: str, batch: int, tokens: int, trains: bool, device: str = "cuda", **sizes: Any
) -> list[Any]:
    own = model(name, device, **sizes).train(trains).requires_grad_(trains)
    if name == "vit":
        return [own, torch.randn(batch, 3, 224, 224, device=device, dtype=torch.bfloat16)]
    return [own, torch.randint(1, own.config.vocab_size, (batch, tokens), device=device)]


def _settings(name: str, trains: bool, invariant: bool) -> dict[str, list[routes.Setting]]:
    """What each contender does to the model."""
    ours = functools.partial(routes.fusion, return_logits=not trains)
    found: dict[str, list[routes.Setting]] = {"fusion": [ours()], "inductor": [routes.inductor]}
    peers: dict[str, list[routes.Setting]] = {
        "SDPA": [routes.attention("sdpa"), routes.inductor],
        "FlexAttention": [routes.attention("flex_attention"), routes.inductor],
        "FLA": [routes.inductor, routes.fla("forward")],
    }
    if trains:
        peers["Liger"] = [routes.liger]
    found |= {peer: peers[peer] for peer in MODELS[name].peers if peer in peers}
    if trains and MODELS[name].sizes.get("vocab_size", 0) > LARGE_VOCABULARY:
        found["inductor, loss only"] = [routes.loss_only, routes.inductor]
        found["Liger's loss"] = [routes.liger_loss]
    if trains and "FLA" in found:
        del found["inductor"]  # It unrolls the delta rule, and has no result after 400 s.
    return found | ({"fusion, invariant": [ours(options=INVARIANT)]} if invariant else {})


def _on_a_twin(function: Callable[..., Any], settings: Sequence[routes.Setting]) -> Callable[..., Any]:
    twin = functools.cache(functools.partial(routes.twin, settings=settings))
    return lambda model, inputs: function(twin(model), inputs)


def _case(
    name: str, batch: int, tokens: int, trains: bool = False, invariant: bool = False, **sizes: Any
) -> Case:
    function, label = (gradients, f"{name}/training") if trains else (logits, f"{name}/prefill")
    contenders = {
        who: Contender(
            functools.partial(_on_a_twin, function, settings),
            ours=results.is_ours(who),
            is_slow=any(fnmatch.fnmatch(f"{label}/{who}", pattern) for pattern in _SLOW),
        )
        for who, settings in _settings(name, trains, invariant).items()
    }
    return Case(
        f"model/{label}",
        function,
        functools.partial(_inputs, name, batch, tokens, trains, **sizes),
        functools.partial(check, function),
        moved_bytes=0,
        others=contenders,
        is_captured=False,
        repeats=not trains,  # A backward pass that is left to PyTorch may add with atomics.
        has_inductor=False,
        is_model=True,
    )


def _decode_case(batch: int, used: int, capacity: int) -> Case:
    """One step over a long static cache, without `generate`."""

    def inputs() -> list[Any]:
        own = llama(num_hidden_layers=2, vocab_size=32000)
        ids = torch.randint(32000, (batch, 1), device="cuda")
        return [own, ids, torch.tensor(used, device="cuda"), cache_tensors(own, batch, capacity)]

    case = Case(
        f"model/llama/decode{batch}", step, inputs, functools.partial(check, step), 0, is_captured=False
    )
    invariant = Contender(lambda: case.compiled("fusion", INVARIANT), ours=True)
    return dataclasses.replace(case, others={"fusion, invariant": invariant})


def cases() -> Iterator[Case]:
    for name, batch, tokens in (
        ("llama-1b", 1, 2048),
        ("llama", 2, 2048),
        ("gpt-oss-32", 1, 4096),
        ("gemma4", 1, 4096),
        ("gemma2", 1, 4096),
        ("gpt2", 8, 1024),
        ("bert", 16, 512),
        ("vit", 64, 197),
    ):
        yield from (_case(name, batch, tokens, trains) for trains in (False, True))
    yield from (_case("qwen3", 4, 2048, trains, invariant=True) for trains in (False, True))
    yield _case("qwen3-moe", 2, 2048, head_dim=128)
    yield _case("qwen3-moe", 4, 2048, trains=True, invariant=True, head_dim=128)
    yield _case("qwen3.5", 1, 4096)
    yield _case("qwen3.5", 2, 2048, trains=True, invariant=True)
    yield _case("kimi-linear", 1, 2048)
    yield _case("nemotron-h", 1, 1024)
    yield _case("gpt-oss", 1, 4096, invariant=True)
    yield _case("gpt-oss", 1, 4096, trains=True)
    yield _case("v3.2", 1, 4096)
    yield _case("v4", 2, 2048)
    yield _case("v4", 2, 1024, trains=True)
    yield _case("v4-compressed", 1, 4096)
    yield from (_decode_case(1, 8192, 32768), _decode_case(16, 4096, 4200))
