"""Measures what matching adds to a compile, and how it grows with the graph.

    python -m tools.matching_cost [MODEL ...] [--patterns]

Times are CPU seconds, so other work on the machine hardly moves them. Each measurement has a process of its
own and empty caches. The models come from `transformers` and are compiled for the CPU. It exits with 1 if
matching adds 5% to a graph with nothing to fuse, or ten times the nodes cost over twelve times the time.
"""

from __future__ import annotations

import argparse
import gc
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
import transformers
from tabulate import tabulate

import fusion_backend
from fusion_backend._torch import inductor
from fusion_backend.testing import record_launches

MOST_SHARE, MOST_GROWTH = 0.05, 12.0
_OPTIONS = {"fusion.interpret": True, "compile_threads": 1}

_GROUPED = {"num_key_value_heads": 2, "intermediate_size": 1024, "head_dim": 64}
_EXPERTS = {"num_experts_per_tok": 2, "experts_implementation": "batched_mm"}
MODELS: dict[str, Callable[[int], dict[str, Any]]] = {
    "llama": lambda layers: _GROUPED,
    "qwen3": lambda layers: _GROUPED | {"attn_implementation": "eager"},
    "mixtral": lambda layers: _GROUPED | _EXPERTS | {"num_local_experts": 4, "intermediate_size": 256},
    "gpt2": lambda layers: {},
    "deepseek_v4": lambda layers: _EXPERTS | {
        "head_dim": 64, "q_lora_rank": 256, "o_lora_rank": 256, "o_groups": 2, "n_routed_experts": 4,
        "moe_intermediate_size": 256, "layer_types": ["sliding_attention"] * layers,
        "mlp_layer_types": ["moe"] * layers,
    },
}  # fmt: skip

# Patterns that none of the models has, though each shares operations with them, and their arguments' shapes.
UNMATCHED: list[tuple[Callable[..., Any], list[Any]]] = [
    (lambda y, x, post, comb: post[..., None] * y[..., None, :] + comb.mT @ x, [(3, 8), (3, 4, 8), (3, 4), (3, 4, 4)]),
    (lambda gate, up: F.gelu(gate) * up, [(4, 8), (4, 8)]),
    (lambda x: x.relu().square(), [(4, 8)]),
    (lambda start, end, weight: start + weight * (end - start), [(4, 8)] * 3),
    (lambda x, weight, bias: F.gelu(F.linear(x, weight, bias)), [(4, 8), (6, 8), (6,)]),
    (lambda x, cap: (x / cap).tanh() * cap, [(4, 8), 30.0]),
    (lambda x, y, gain, eps: F.layer_norm(x + y, gain.shape, gain, None, eps), [(4, 8), (4, 8), (8,), 1e-5]),
    (lambda x, gain, eps: F.rms_norm(x, gain.shape, 1 + gain, eps), [(4, 8), (8,), 1e-5]),
    (lambda x, w, a, b, scale: x @ w + x @ a @ b * scale, [(4, 8), (8, 6), (8, 2), (2, 6), 2.0]),
    (lambda x, w: (x @ w).log_softmax(-1), [(4, 8), (8, 6)]),
]  # fmt: skip


def examples(shapes: Sequence[Any]) -> list[Any]:
    return [torch.empty(shape) if isinstance(shape, tuple) else shape for shape in shapes]


@dataclass
class Cost:
    nodes: int = 0
    fused: bool = False
    matching: float = 0.0  # all that the backend does outside Inductor
    compile: float = 0.0  # the rest: Dynamo, AOTAutograd and Inductor
    compilers: float = 0.0  # the C++ compiler's processes


def _measure(model: Callable[..., Any], data: torch.Tensor, compiles: bool) -> Cost:
    cost, compile_graph = Cost(), inductor.compile_graph

    def theirs(gm: torch.fx.GraphModule, *args: Any) -> Any:
        cost.matching += time.process_time()
        compiled = compile_graph(gm, *args) if compiles else gm.forward
        cost.matching -= time.process_time()
        return compiled

    def backend(gm: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        cost.nodes += len(gm.graph.nodes)
        gc.freeze()  # A full collection of Dynamo's objects would be charged to whoever sets it off.
        cost.matching -= time.process_time()
        compiled = fusion_backend.backend(gm, inputs, options=_OPTIONS)
        cost.matching += time.process_time()
        cost.compile = time.process_time() - start - cost.matching
        return compiled

    start, before = time.process_time(), _in_children()
    with (
        mock.patch.object(inductor, "compile_graph", theirs),
        record_launches(run=False) as launched,
        torch.no_grad(),
    ):
        torch.compile(model, backend=backend)(data)
    cost.fused, cost.compilers = bool(launched), _in_children() - before
    return cost


def _in_children() -> float:
    return os.times().children_user + os.times().children_system


def _measure_afresh(name: str, layers: int, width: int, patterns: bool, compiles: bool) -> Cost:
    for at, (function, shapes) in enumerate(UNMATCHED if patterns else ()):
        given = examples(shapes).copy
        fusion_backend.register_pattern(name=f"unmatched{at}", example_inputs=given, replacement=function)(
            function
        )
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        torch.set_num_threads(1)
        # Imports, and Inductor's probing of the C++ compiler, belong to no graph.
        _measure(lambda x: x.softmax(0) @ x, torch.ones(2, 2), compiles)
        config = transformers.AutoConfig.for_model(
            name, vocab_size=256, hidden_size=width, num_attention_heads=8, num_hidden_layers=layers,
            use_cache=False, bos_token_id=0, eos_token_id=0, **MODELS[name](layers),
        )  # fmt: skip
        model = transformers.AutoModel.from_config(config).eval()
        return _measure(model, torch.zeros(2, 32, dtype=torch.long), compiles)


def measure(name: str, layers: int, width: int, patterns: bool, compiles: bool) -> Cost:
    """Without `compiles`, Inductor is skipped."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure_afresh, name, layers, width, patterns, compiles).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=f"some of {', '.join(MODELS)}")
    parser.add_argument("--layers", type=int, default=2, help="of the smaller graph")
    parser.add_argument("--width", type=int, default=512, help="the hidden size")
    parser.add_argument("--patterns", action="store_true", help="register ten that match nothing")
    args = parser.parse_args()
    if unknown := set(args.models) - set(MODELS):
        parser.error(f"unknown model {unknown.pop()!r}; the known ones are {', '.join(MODELS)}")

    rows, passed = [], True
    for name in args.models:
        small = measure(name, args.layers, args.width, args.patterns, compiles=True)
        large = measure(name, 12 * args.layers, args.width, args.patterns, compiles=False)
        share = small.matching / (small.compile + small.compilers)
        growth = 10 * (large.matching / large.nodes) / (small.matching / small.nodes)
        passed &= growth <= MOST_GROWTH and (small.fused or share < MOST_SHARE)
        rows.append([
            name, "yes" if small.fused else "no", small.nodes, f"{small.matching:.3f}",
            f"{small.compile + small.compilers:.1f}", f"{share:.2%}", f"{small.matching / small.compile:.2%}",
            large.nodes, f"{large.matching:.3f}", f"{growth:.1f}",
        ])  # fmt: skip
    headers = ["model", "fuses", "nodes", "matching, s", "compile, s", "adds", "without C++"]
    print(tabulate(rows, [*headers, "nodes", "matching, s", "time for 10× the nodes"], disable_numparse=True))
    sys.exit(not passed)


if __name__ == "__main__":
    main()
