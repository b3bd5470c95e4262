"""Trains a small, unedited DeepseekV4ForCausalLM under eager, Inductor and this backend, and plots the three.

    python examples/train_deepseek_v4.py --steps 300 --out training.png

The task is to continue a random Markov chain. Without a GPU the kernels are interpreted, so pass
small sizes: --steps 3 --hidden 32 --layers 1 --batch 1 --length 8
"""

from __future__ import annotations

import argparse
import gc
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from matplotlib.figure import Figure

VOCABULARY = 256
BACKENDS = ["eager", "inductor", "fusion"]


@dataclass(frozen=True)
class Run:
    losses: list[float]
    milliseconds: float  # the median step
    peak_megabytes: float  # 0 without a GPU


def make_model(hidden: int, layers: int) -> torch.nn.Module:
    config = transformers.DeepseekV4Config(
        vocab_size=VOCABULARY, hidden_size=hidden, num_hidden_layers=layers, num_attention_heads=4, head_dim=64,
        q_lora_rank=128, o_groups=1, o_lora_rank=128, layer_types=["sliding_attention"] * layers,
        mlp_layer_types=["moe"] * layers, n_routed_experts=2, num_experts_per_tok=2, moe_intermediate_size=256,
        use_cache=False,
    )  # fmt: skip
    return transformers.DeepseekV4ForCausalLM(config)


def make_batches(steps: int, batch: int, length: int) -> torch.Tensor:
    """Each token is followed by one of four, so the loss can fall to log 4."""
    successors = torch.randint(VOCABULARY, (VOCABULARY, 4))
    tokens = [torch.randint(VOCABULARY, (steps, batch))]
    for _ in range(length):
        tokens.append(successors[tokens[-1], torch.randint(4, (steps, batch))])
    return torch.stack(tokens, -1)


def train(backend: str, args: argparse.Namespace, device: torch.device) -> Run:
    torch.manual_seed(0)
    model = make_model(args.hidden, args.layers).to(device, torch.bfloat16)
    batches = make_batches(args.steps, args.batch, args.length).to(device)
    options = {"fusion.interpret": True} if backend == "fusion" and device.type == "cpu" else None
    forward = model if backend == "eager" else torch.compile(model, backend=backend, options=options)  # type: ignore[arg-type]
    optimiser = torch.optim.AdamW(model.parameters(), lr=5e-4, fused=device.type == "cuda")
    losses, seconds = [], []
    for tokens in batches:
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        logits = forward(tokens[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() / 1e6 if device.type == "cuda" else 0.0
    return Run(losses, statistics.median(seconds) * 1e3, peak)


def plot(runs: dict[str, Run], path: Path) -> None:
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    loss, step, memory = figure.subplots(1, 3, width_ratios=[2, 1, 1])
    for backend, run in runs.items():
        loss.plot(run.losses, label=backend)
        step.bar_label(step.bar(backend, run.milliseconds), fmt="%.1f")
        memory.bar_label(memory.bar(backend, run.peak_megabytes), fmt="%.0f")
    loss.set(title="loss", xlabel="step")
    loss.legend()
    step.set(title="median step, ms")
    memory.set(title="peak GPU memory, MB")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name, default in {"steps": 300, "hidden": 1024, "layers": 2, "batch": 32, "length": 256}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--out", type=Path, default=Path("training.png"))
    args = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    runs = {}
    for backend in args.backends:
        run = runs[backend] = train(backend, args, device)
        print(f"{backend:8}  loss {run.losses[0]:.3f} to {run.losses[-1]:.3f}", end="  ")
        print(f"{run.milliseconds:.1f} ms a step  {run.peak_megabytes:.0f} MB")
        torch.compiler.reset()
        gc.collect()
    plot(runs, args.out)


if __name__ == "__main__":
    main()
