"""The speed targets that are met on the GPU that the manual names for each. The benchmark fails when one is lost."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterator, Mapping

_RELATIVES = ("hyper", "manifold", "attention_residual")
# A pattern of cases, a contender or the floor, and the most that our time may be as a multiple of that one's.
TARGETS = (
    ("model/v4/prefill", "inductor", 1 / 1.9),
    ("model/v4/training", "inductor", 1 / 1.4),
    ("model/gpt-oss/prefill", "inductor", 1 / 3.5),
    ("model/llama/decode1", "inductor", 1 / 2.4),
    ("model/llama/decode16", "inductor", 1 / 3),
    ("model/v3.2/prefill", "inductor", 1 / 2),
    ("indexer/4096x4096x64", "without the pattern", 1 / 9),
    ("attention/padded", "inductor", 1 / 2),
    ("attention/32x8192", "floor", 1.15),
    ("attention/1x131072", "floor", 1.15),
    ("mhc_pre/1x*", "inductor", 1 / 6),
    ("mhc_pre/128x4096", "inductor", 1 / 6),
    ("mhc_pre/1010x4096", "FlashInfer", 0.87),
    ("mhc_post_pre/256x4096", "FlashInfer", 0.8),
    ("mhc_post_pre/8192x4096", "apart", 0.85),
    ("mhc_post_pre/*/shifted", "floor", 1.3),
    ("mhc_post/8192x4096", "floor", 1.1),
    ("mhc_training/*", "inductor", 1 / 3),
    ("einsum/bhr/*", "inductor", 1 / 1.05),
    *((f"matmul_persistent/{rows}x4096x4096", "inductor", 1.05) for rows in (1, 16, 128, 512, 4096)),
    ("matmul_persistent/float32/*", "inductor", 1.05),
    ("invariant/llama/*", "inductor", 1.03),
    ("einsum/bmk/129x*", "DeepGEMM", 1.0),
    ("einsum/bmk/4096x*", "DeepGEMM", 1.0),
    ("attention/*", "flex", 1.0),
    ("attention/*/training", "inductor", 1.0),
    ("attention/wide", "flex", 1 / 2),
    ("attention/wide/training", "inductor", 1 / 2.5),
    ("attention/sinks", "library", 1.15),
    ("attention/cap", "library", 1.15),
    ("attention/plain", "library", 1.05),
    ("formats/int4_32x8192", "inductor", 1 / 13),
    ("formats/int4_1x8192", "inductor", 1 / 4),
    ("formats/*latent", "inductor", 1 / 1.5),
    ("formats/int4_weight_1", "inductor", 1 / 4),
    ("formats/int4_weight_16", "inductor", 1 / 4),
    ("formats/*_weight_64", "inductor", 1.0),
    ("torchao/int*", "by hand", 1.1),
    ("torchao/*", "inductor", 1.05),
    ("head/log_probs/8192", "inductor", 1.0),
    ("model/qwen3/invariant_training", "inductor", 1.1),
    ("model/qwen3-moe/training", "inductor", 1 / 1.3),
    ("model/qwen3-moe/invariant_training", "inductor", 1.15),
    ("model/qwen3*/invariant_prefill", "no option", 1.1),
    ("model/llama/invariant_decode*", "no option", 1.1),
    ("recurrence/gated_delta/*[0-9]", "FLA", 0.9),
    ("recurrence/mamba/*", "FLA", 0.9),
    ("recurrence/*", "FLA", 1.0),
    ("model/qwen3.5/prefill", "FLA", 1 / 1.3),
    ("model/qwen3.5/training", "FLA", 1 / 1.2),
    ("model/qwen3.5/invariant_training", "no option", 1.3),
    ("model/kimi-linear/prefill", "FLA", 1 / 1.1),
    ("model/nemotron-h/prefill", "inductor", 1 / 6),
    ("spellings/latent-float8*", "inductor", 1 / 1.3),
    *((f"spellings/{name}", "inductor", 1.0) for name in ("latent-*", "channels_first", "blocks_of_*")),
    ("spellings/*", "inductor", 1.05),
    ("sweep/*", "inductor", 1.05),
    *((f"relatives/{name}", "inductor", 1 / 3) for name in _RELATIVES),
    *((f"relatives/{name}/training", "inductor", 1 / 2.5) for name in _RELATIVES),
)
# The cases that miss their targets on one GPU.
NOT_MET_ON = {"H100": {"mhc_training/8192x4096"}}


def lost(case: str, times: Mapping[str, float], gpu: str) -> Iterator[str]:
    """A line for each target of `case` that `times` miss. One whose contender did not run is passed over."""
    if any(model in gpu and case in cases for model, cases in NOT_MET_ON.items()):
        return
    for pattern, other, most in TARGETS:
        is_timed = fnmatch.fnmatch(case, pattern) and "fusion" in times and other in times
        if is_timed and (ratio := times["fusion"] / times[other]) > most:
            yield f"{case}: our time is {ratio:.2f} times that of {other}, and the target is {most:.2f}"
