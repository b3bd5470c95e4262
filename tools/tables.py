"""The tables of the docs: which cases each shows, and its Markdown. `make bench` runs these cases."""

from __future__ import annotations

import functools
import itertools
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence

from tools.results import Record, figures, is_ours

Stored = Mapping[str, Record]
Rows = list[list[str]]  # The first is the header.


def _named(form: str, *parts: object) -> list[str]:
    return [form.format(part) for part in parts]


# The README's cases, each with its label and, for `generate`, its batch.
HEADLINE = {
    "generate/llama/1": ("`generate`, Llama 1B", 1),
    "generate/qwen3-moe/1": ("`generate`, Qwen3-MoE, 6 layers", 1),
    "generate/qwen3-moe/32": ("`generate`, Qwen3-MoE, 6 layers, batch 32", 32),
    "model/qwen3.5/prefill": ("prefill, Qwen3.5, 4 layers", 0),
    "model/qwen3-moe/prefill": ("prefill, Qwen3-MoE, 2 layers", 0),
    "model/gpt-oss-32/prefill": ("prefill, gpt-oss, 2 layers of 32 experts", 0),
    "model/llama-1b/prefill": ("prefill, Llama 1B", 0),
    "model/qwen3-moe/training": ("training, Qwen3-MoE, 2 layers", 0),
    "model/llama-1b/training": ("training, Llama 1B", 0),
    "model/bert/training": ("training, BERT, 2 layers", 0),
}
_TRAINED = (
    "llama-1b", "llama", "qwen3", "qwen3-moe", "qwen3.5", "gpt-oss", "gpt-oss-32", "v4", "gemma2", "gemma4", "bert",
)  # fmt: skip
_RELATIVES = ("hyper", "manifold", "attention_residual")
MODELS = {
    "generate": _named(
        "generate/{}", "llama/1", "llama/1/default_cache", "llama/32", "llama/256", "llama-int4/1", "qwen3-moe/1",
        "qwen3-moe/32", "qwen3.5/1",
    ),
    "prefill": _named("model/{}/prefill", *_TRAINED, "kimi-linear", "nemotron-h", "v3.2", "v4-compressed"),
    "training": _named("model/{}/training", *_TRAINED),
}  # fmt: skip
BLOCKS = {
    "attention": [
        *_named("attention/{}", "sinks", "window", "wide", "cap", "plain", "repeated", "padded"),
        *_named("attention/{}/training", "sinks", "window", "wide", "cap", "plain"),
    ],
    "decode steps": _named("model/llama/decode{}", 1, 16),
    "int8 caches": _named("attention/{}", "1x2048", "1x6053", "1x131072", "32x8192", "1x2048_of_131072"),
    "packed": _named(
        "formats/{}", "int4_1x8192", "int4_32x8192", "nvfp4_32x8192", "mxfp4_32x8192",
        *_named("{}_32x8192/32_heads", "int8", "int4", "int4_with_zeros", "int4_in_groups", "hf_int4"),
        "latent", "chosen_latent", "int8_weight_1", "int8_weight_64", "int4_weight_1", "int4_weight_64",
        "int4_in_bfloat16_weight_1",
    ) + _named("torchao/{}/1", "int8", "int4", "float8", "nvfp4"),
    "experts": _named(
        "experts/{}", "qwen3/1", "qwen3/32", "qwen3/256", "qwen3/8192", "qwen3/8192/skewed", "qwen3/8192/training",
        "wide/4096", "wide/1/mxfp4", "wide/32/mxfp4", "mixtral/1", "mixtral/4096",
    ),
    "recurrences": _named(
        "recurrence/{}", "gated_delta/1x8192", "gated_delta/8x2048", "gated_delta/1x8192/training", "kda/1x4096",
        "kda/1x2048/training", "mamba/1x2048",
    ),
    "short convolutions": _named("short_convolution/{}", "prefill/1x4096", "training/2x2048", "decode/64x1"),
    "indexers": _named("indexer/{}", "4096x4096x64", "512x16384x64", "1x131072x64"),
    "head": _named(
        "head/{}", "log_probs/8192", "loss/8192", "loss/65536", "invariant_log_probs/8192", "invariant_loss/8192"
    ),
    "mhc": [
        *_named("mhc_pre/{}x4096", 1, 128, 1010, 8192),
        "mhc_post/8192x4096",
        *_named("mhc_post_pre/{}x4096", 1, 256, 8192),
        "mhc_training/8192x4096",
    ],
    "relatives": _named("relatives/{}", *_RELATIVES) + _named("relatives/{}/training", *_RELATIVES),
    "contractions": _named("einsum/{}", "bmk/129x128x384x128", "bmk/4096x128x384x128", "bhr/4096", "bhd/4096"),
    "invariance": [
        *_named("matmul_persistent/{}x4096x4096", 1, 128, 512, 560, 4096),
        *_named("invariant/{}", "log_softmax/512x128256", "mean/dim2"),
    ],
    "spellings": _named(
        "spellings/{}", "latent-float8_e4m3fn", "latent-bfloat16", "scaled_latent-whole", "scaled_latent-chosen",
        "channels_first", "blocks_of_34_bytes", "small_int8", "channel_mix",
    ),
}  # fmt: skip
_WITH_MEMORY = ("decode steps", "packed", "experts", "indexers", "head")
SWEEP = ("sweep/0/", "sweep/1/")
SHOWN = [*itertools.chain(*MODELS.values(), *BLOCKS.values())]


def rendered(stored: Stored) -> dict[str, str]:
    """The text of each part of the docs, by the name in its marker."""
    found = {"sweep": _table([name for name in stored if name.startswith(SWEEP)], stored, _sweep)}
    found |= {"runs": _runs(stored), "headline": _table(HEADLINE, stored, _headline)}
    for name, cases in MODELS.items():
        found[name] = _table(cases, stored, _models)
    for name, cases in BLOCKS.items():
        found[name] = _table(cases, stored, functools.partial(_blocks, has_memory=name in _WITH_MEMORY))
    return found


def title(contender: str) -> str:
    return contender.replace("inductor", "Inductor")


def _table(cases: Iterable[str], stored: Stored, rows: Callable[[Sequence[Record]], Rows]) -> str:
    """Of the cases that were measured. Its first cell names the GPU."""
    if not (records := [stored[case] for case in cases if case in stored]):
        return "Not measured yet."
    header, *body = rows(records)
    header[0] = header[0].format(gpu=records[0]["gpu"].removeprefix("NVIDIA ").removesuffix(" 80GB HBM3"))
    rule = ["-:" if all(row[at][:1] in "0123456789" for row in body) else "-" for at in range(len(header))]
    return "\n".join(f"|{'|'.join(row)}|" for row in (header, rule, *body))


def _number(value: float | None, unit: float = 1) -> str:
    """Up to three digits, or all those before the point."""
    if value is None:
        return ""
    return f"{value / unit:.0f}" if value / unit >= 99.95 else f"{value / unit:.3g}"


def _whole(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}"


def _blocks(records: Sequence[Record], has_memory: bool) -> Rows:
    timed = [*dict.fromkeys(who for record in records for who in figures(record))]
    timed.sort(key=lambda who: (not is_ours(who), who != "inductor"))
    columns: dict[str, list[str]] = {"µs on {gpu}": [f"`{record['case']}`" for record in records]}
    columns["floor"] = [_number(record.get("floor") or None) for record in records]
    columns |= {title(who): [_number(figures(record).get(who)) for record in records] for who in timed}
    for who in timed * has_memory:
        columns[f"MiB, {title(who)}"] = [_whole(figures(record, "mib").get(who)) for record in records]
    return [
        [*row] for row in zip(*([name, *cells] for name, cells in columns.items() if any(cells)), strict=True)
    ]


def _models(records: Sequence[Record]) -> Rows:
    """Ours first, and then the others; each from the fastest."""
    rows = [["on {gpu}", "contender", "clock, ms", "GPU, ms", "peak MiB", "compile, s"]]
    for record in records:
        times, label = figures(record, "clock"), f"`{record['case']}`"
        for who in sorted(record["contenders"], key=lambda who: (not is_ours(who), times[who])):
            own = record["contenders"][who]
            clock, time = (_number(own[figure], 1000) for figure in ("clock", "time"))
            rows.append([label, title(who), clock, time, _whole(own["mib"]), _whole(own["cold"])])
            label = ""
    return rows


def _headline(records: Sequence[Record]) -> Rows:
    rows = [["on {gpu}", "unit", "fusion", "Inductor", "best other"]]
    for record in records:
        (label, batch), times = HEADLINE[record["case"]], figures(record, "clock")
        cells = {
            who: _whole(batch * 1e6 / time) if batch else _number(time, 1000) for who, time in times.items()
        }
        for who in (others := [who for who in times if not is_ours(who)]):
            cells[who] += f" ({times[who] / times['fusion']:.2f}×)"
        best = min(others, key=times.__getitem__)
        unit = "tokens/s" if batch else "ms"
        rows.append(
            [label, unit, cells["fusion"], cells.get("inductor", ""), f"{cells[best]}: {title(best)}"]
        )
    return rows


def _sweep(records: Sequence[Record]) -> Rows:
    ratios = [times["fusion"] / times["inductor"] for times in map(figures, records)]
    found = (min(ratios), statistics.geometric_mean(ratios), max(ratios))
    return [
        ["blocks on {gpu}", "least", "geometric mean", "most"],
        [str(len(ratios)), *(f"{ratio:.2f}" for ratio in found)],
    ]


def _runs(stored: Stored) -> str:
    records = [stored[name] for name in SHOWN if name in stored]
    versions = " and ".join(sorted({record["torch"].partition("+")[0] for record in records}))
    lines = [f"The figures are for PyTorch {versions}."]
    if missing := len(SHOWN) - len(records):
        lines.append(f"{missing} of the {len(SHOWN)} cases have not been measured, and have no row.")
    if (count := len({record["code"] for record in records})) > 1:
        lines.append(f"The rows come from {count} versions of the backend's code.")
    return " ".join(lines)
