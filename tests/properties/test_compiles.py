"""A result does not depend on what was compiled before it, on a warm cache, or on Inductor's options."""

import contextlib

import torch

from fusion_backend import explain
from fusion_backend.testing import assert_accurate, in_float64, through_inductor
from tests.support.properties import blocks
from tests.support.properties.blocks import BLOCKS, Draw, with_seeds
from tests.support.running import INTERPRET, gradients, in_new_process

INDUCTOR_OPTIONS = [
    {"cpp_wrapper": True},
    {"allow_buffer_reuse": False},
    {"inplace_buffers": False},
    {"emulate_precision_casts": True},
    {"epilogue_fusion": False},
    {"freezing": True},
    {"graph_partition": False},
    {"keep_output_stride": True, "comprehensive_padding": False},
    {"max_autotune": True},
    {"memory_planning": True},
    {"pattern_matcher": False},
    {"reorder_for_peak_memory": False},
    {"size_asserts": False},
]


def check_against_eager(block, options=None, dynamic=False, trains=False):
    def fused(*inputs):
        with block.registration():
            settings = INTERPRET | block.options | (options or {})
            report = explain(block.function, options=settings, dynamic=dynamic)(*inputs)
        assert report.matches or not block.fuses, report
        return report.output

    def outcome(function, *inputs):
        return gradients(function, *inputs) if trains else function(*inputs)

    inputs = [t.requires_grad_(trains and t.is_floating_point()) for t in block.inputs]
    exact = in_float64(lambda *inputs: outcome(block.function, *inputs), *inputs)
    assert_accurate(outcome(fused, *inputs), outcome(block.function, *inputs), exact, rtol=1e-4, atol=1e-5)


@with_seeds(BLOCKS, quick={blocks.attention: 1, blocks.per_head: 1, blocks.post_step: 1})
def test_compiles_that_differ_in_one_size_or_constant(block, seed, without_inductor):
    draw = Draw(block.__name__, seed)
    trains = draw.rng.random() < 0.3
    check_against_eager(block(draw), trains=trains)
    for name in draw.rng.sample(list(draw.chosen), len(draw.chosen)):
        draw.change(name)
        print(draw)
        check_against_eager(block(draw), trains=trains)


@with_seeds(BLOCKS, quick={blocks.per_head: 1}, seeds=4)
def test_any_options_of_inductors(block, seed):
    draw = Draw(block.__name__, seed)
    options = {key: value for own in draw.rng.sample(INDUCTOR_OPTIONS, 3) for key, value in own.items()}
    dynamic, trains = (draw.rng.random() < 0.4 for _ in range(2))
    made = block(draw)
    print(draw, options, f"{dynamic=}, {trains=}")
    # Our kernels are lowered as on a GPU, unless the module is C++, which cannot run the interpreter.
    with contextlib.nullcontext() if "cpp_wrapper" in options else through_inductor():
        check_against_eager(made, options, dynamic, trains)


def train(name, seed, changes):
    """Checks a block, then the same with each of `changes` choices changed. Returns the hits in the cache."""
    draw = Draw(name, seed)
    dynamic = draw.rng.random() < 0.4
    for _ in range(1 + changes):
        check_against_eager(getattr(blocks, name)(draw), dynamic=dynamic, trains=True)
        draw.change(draw.rng.choice(list(draw.chosen)))
    return torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]


@with_seeds(BLOCKS, quick={}, seeds=2)
def test_a_second_process_on_a_warm_cache(block, seed, tmp_path):
    assert in_new_process(train, block.__name__, seed, 0, cache=tmp_path) == 0
    assert in_new_process(train, block.__name__, seed, 1, cache=tmp_path) > 0
