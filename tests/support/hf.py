"""Small `transformers` models and this package's caches for them, on every supported release."""

import inspect

import torch
import transformers

from fusion_backend import hf
from tests.support.attention.models import COMMON, GROUPED, small_model

FORMATS = ["int8", "fp8", "int4"]
CACHES = [*FORMATS, "Int8Cache"]
WINDOW = 12
IDS = torch.tensor([[1, 2, 3]])
WITH_STATES = {
    "Qwen3_5": {  # a recurrent layer, then one of attention
        "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1,
        "linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 8,
    },
    "NemotronH": {  # with a layer that has no state
        "layers_block_type": ["mamba", "mlp", "attention"], "num_hidden_layers": 3, "mamba_num_heads": 4,
        "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 8, "chunk_size": 8,
    },
    "FalconH1": {  # both in each layer
        "mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8,
    },
    "Lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "DeepseekV32": {
        "num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8, "v_head_dim": 16, "index_topk": 6, "index_head_dim": 16, "index_n_heads": 8,
        "mlp_layer_types": ["dense"] * 2,
    },
}  # fmt: skip
# The newest releases call `past_key_values` `cache`.
KEYWORD = (
    "cache" if "cache" in inspect.signature(transformers.LlamaModel.forward).parameters else "past_key_values"
)


class Toy(transformers.PreTrainedModel):
    """Quick to compile. `layer` is a function of the embeddings, and is called in a loop, as layers are."""

    def __init__(self, layer=torch.cos):
        super().__init__(transformers.PreTrainedConfig())
        self.embed, self.layer = torch.nn.Embedding(4, 4).requires_grad_(False), layer

    def forward(self, input_ids, cache=None, name=""):
        x = self.embed(input_ids) + len(name)
        for _ in range(2):
            x = self.layer(x)
        return x


def model_of(name, device="cpu", **settings):
    """A frozen model that never ends its text. gpt-oss and Gemma 2 have one layer with a window and one without."""
    settings = {"use_cache": True, "eos_token_id": None, "pad_token_id": 0} | settings
    settings |= {"sliding_window": None if name == "llama" else WINDOW}
    return small_model(name, device, **settings).eval().requires_grad_(False)


def model_with_states(name, device="cpu"):
    kind = getattr(transformers, f"{name}ForCausalLM")
    settings = (
        COMMON | GROUPED | {"use_cache": True, "eos_token_id": None, "pad_token_id": 0} | WITH_STATES[name]
    )
    del settings["sliding_window"]
    return kind(kind.config_class(**settings)).to(device).eval().requires_grad_(False)


def qwen3(device="cpu", kind=transformers.Qwen3ForCausalLM, **settings):
    config = kind.config_class(
        vocab_size=64, hidden_size=32, num_attention_heads=4, head_dim=16, num_hidden_layers=1,
        initializer_range=0.1, pad_token_id=0, **GROUPED, **settings,
    )  # fmt: skip
    return kind(config).to(device).eval()


def t5(device="cpu", layers=2):
    config = transformers.T5Config(
        vocab_size=16, d_model=16, d_kv=16, d_ff=16, num_layers=layers, num_heads=2, decoder_start_token_id=0,
        eos_token_id=None,
    )  # fmt: skip
    return transformers.T5ForConditionalGeneration(config).to(device).eval().requires_grad_(False)


def paired(kind, model, length, cross_length):
    """The cache of an encoder-decoder model."""
    return transformers.EncoderDecoderCache(*(cache_of(kind, model, n) for n in (length, cross_length)))


def cache_of(kind, model, length):
    if kind == "Int8Cache":
        return hf.Int8Cache(model.config, length)
    if kind == "StaticCache":
        return transformers.StaticCache(model.config, length)
    return hf.QuantizedCache(model.config, length, format=kind)


def over(cache):
    """The keyword argument that passes `cache`."""
    return {KEYWORD: cache}


def logits_over(cache, model, tokens, chunks):
    """The logits of `tokens`, fed in pieces of the lengths `chunks`."""
    return torch.cat([model(piece, **over(cache)).logits for piece in tokens.split(chunks, 1)], 1)


def greedy(model, prompt, count, cache=None, **options):
    options = {"attention_mask": torch.ones_like(prompt)} | ({} if cache is None else over(cache)) | options
    return model.generate(prompt, max_new_tokens=count, do_sample=False, **options)


def score_packed(model, prompts, answers):
    """The logits behind each token of `answers`, from a training pass over all sequences in one row."""
    rows = [torch.cat(pair) for pair in zip(prompts, answers, strict=True)]
    positions = torch.cat([torch.arange(len(row), device=row.device) for row in rows])
    masks = _packed_masks(model, positions) if model.config.model_type == "gpt_oss" else None
    logits = model.train()(torch.cat(rows)[None], masks, positions[None], use_cache=False).logits[0]
    return torch.stack([row[-answers.shape[1] - 1 : -1] for row in logits.split([*map(len, rows)])]).float()


def _packed_masks(model, positions):
    """gpt-oss does not look for packed sequences, so it gets a 4-D mask for each kind of layer."""
    places = torch.arange(len(positions), device=positions.device)
    back = places[:, None] - places
    full = (back >= 0) & (back <= positions[:, None])
    live = {"full_attention": full, "sliding_attention": full & (back < model.config.sliding_window)}
    lowest = torch.finfo(model.dtype).min
    return {kind: torch.where(own, 0.0, lowest).to(model.dtype)[None, None] for kind, own in live.items()}
