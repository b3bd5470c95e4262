"""Random changes to programs that fuse. A seed fixes the program, its inputs and the changes.

`-m slow` runs more seeds. A failure prints the changes and the code.
"""

import collections
import contextlib
import random
from dataclasses import dataclass, field

import pytest
import torch

from fusion_backend import explain
from fusion_backend.testing import assert_accurate, in_float64
from tests.support.attention import spellings as attention
from tests.support.attention.caches import decode_inputs
from tests.support.contractions import LONG_SUMS, PER_HEAD
from tests.support.mhc import post
from tests.support.mhc import spellings as mhc
from tests.support.mhc.relatives import RELATIVES
from tests.support.patterns import registered, rms_norm, swiglu
from tests.support.properties import programs
from tests.support.running import INTERPRET, gradients

pytestmark = pytest.mark.usefixtures("without_inductor")

QUICK_SEEDS, SLOW_SEEDS = 2, 100


@dataclass
class Subject:
    function: object
    inputs: list
    patterns: list
    unpromised: frozenset = frozenset()  # respellings that it need not see through
    registration: object = field(default_factory=contextlib.nullcontext)


# Sizes are often equal, so that an edit to an axis still runs.


# Loops are recognised only if each turn is spelt alike, so these get edits but no respellings.
LOOPS = [mhc.LOGITS["stream_by_stream"], mhc.COLLAPSES["stack_then_sum"], *post.STACKED.values()]


def choice(rng, functions):
    return rng.choice([function for function in functions if function not in LOOPS])


def loops(rng):
    if (function := rng.choice(LOOPS)) in post.STACKED.values():
        return Subject(function, post.post_inputs(4, 4, hidden=4, dtype=torch.float32), ["mhc_post"])
    inputs = mhc.mhc_inputs(4, hidden=rng.choice([4, 40]), dtype=torch.float32)
    return Subject(mhc.block(logits=LOOPS[0], collapse=LOOPS[1]), inputs, ["mhc_pre"])


def pre_step(rng):
    parts = [
        rng.choice([plain, choice(rng, table.values())])
        for plain, table in [
            (mhc.product_then_norm, mhc.LOGITS),
            (lambda logits: mhc.sinkhorn(logits, 2), mhc.SINKHORNS),
            (mhc.multiply_and_sum, mhc.COLLAPSES),
        ]
    ]
    tokens, hidden = rng.choice([(4,), (4,), (2, 3), (1,)]), rng.choice([4, 6, 40])
    inputs = mhc.mhc_inputs(*tokens, hidden=hidden, dtype=torch.float32)
    return Subject(mhc.block(*parts), inputs, ["mhc_pre"])


def post_step(rng):
    spellings = [function for name, function in post.SPELLINGS.items() if name != "without comb"]
    tokens, hidden = rng.choice([(4,), (2, 3)]), rng.choice([4, 12])
    return Subject(
        rng.choice(spellings), post.post_inputs(*tokens, hidden=hidden, dtype=torch.float32), ["mhc_post"]
    )


def relative(rng):
    function, inputs, patterns = RELATIVES[
        rng.choice(["per stream", "streams in the batch", "bias", "attention residual"])
    ]
    return Subject(function, inputs(4, 4, hidden=rng.choice([4, 12]), dtype=torch.float32), patterns)


def two_layers(rng):
    pre = mhc.block(normalise=lambda logits: mhc.sinkhorn(logits, 1))
    inputs = mhc.mhc_inputs(4, hidden=rng.choice([4, 40]), dtype=torch.float32)
    streams_among_tokens = frozenset({"stored_with_the_first_axis_last"})  # The steps then fuse apart.
    return Subject(lambda *inputs: post.layers(*inputs, pre=pre), inputs, post.CHAIN, streams_among_tokens)


def decoding(rng):
    names = sorted(attention.SPELLINGS.keys() - {"garbage_and_nan_zeroed"})  # Masked NaNs need not spread.
    function, prepare = attention.SPELLINGS[rng.choice(names)]
    inputs = prepare(*decode_inputs((15, 7), capacity=16, size=16, dtype=torch.float32))
    return Subject(function, inputs, ["quantized_attention"])


def contraction(rng):
    if rng.random() < 0.5:
        name = rng.choice(sorted(LONG_SUMS.keys() - {"flattened"}))  # Some layouts make that a plain product.
        return Subject(LONG_SUMS[name], [*torch.randn(2, 4, 4, 16)], ["einsum"])
    return Subject(PER_HEAD["merged_heads"], [torch.randn(4, 4, 16), torch.randn(4, 16, 16)], ["einsum"])


def softmax_of_a_product(x, w, temperature):
    return (x @ w / temperature).softmax(-1)


def users_pattern(rng):
    pattern, numbers = rng.choice([(swiglu, ()), (rms_norm, (0.125,)), (softmax_of_a_product, (3.0,))])
    example = torch.randn(3, 3), torch.randn(3, 3), *(7.0 for _ in numbers)
    return Subject(
        lambda x, w: pattern(x.cos(), w, *numbers).sin(),
        [*torch.randn(2, 4, 4)],
        ["mine"],
        unpromised=frozenset({"exp_of_log_softmax"}),
        registration=registered(pattern, lambda: example),
    )


FAMILIES = [pre_step, post_step, relative, two_layers, decoding, contraction, users_pattern]


def with_seeds(families, quick=QUICK_SEEDS):
    cases = [
        pytest.param(family, seed, marks=[pytest.mark.slow] * (seed >= quick))
        for seed in range(SLOW_SEEDS)
        for family in families
    ]
    return pytest.mark.parametrize(("family", "seed"), cases)


def start(family, seed, may_train=False):
    rng = random.Random(f"{family.__name__} {seed}")
    torch.manual_seed(seed)
    subject = family(rng)
    if may_train and rng.random() < 0.3:
        for tensor in subject.inputs:
            if isinstance(tensor, torch.Tensor) and tensor.dtype == torch.float32:
                tensor.requires_grad_(
                    rng.random() < 0.7 and subject.function is not attention.updated_in_place
                )
    return rng, subject, programs.Program(subject.function, *subject.inputs)


def run_beside_eager(subject, program):
    """Checks the results, their strides and gradients, and the arguments afterwards. Returns the report."""
    print(program)
    reports = []

    def fused(*arguments):
        reports.append(explain(program.module.forward, options=INTERPRET)(*arguments))
        return reports[0].output

    def outcome(function, *arguments):
        results = []
        if not any(argument.requires_grad for argument in arguments):
            return function(*arguments), arguments

        def noting(*arguments):
            results.extend(function(*arguments))
            return [*results, *(argument * 1 for argument in arguments if argument.requires_grad)]

        return results, gradients(noting, *arguments)

    with subject.registration:
        actual = outcome(fused, *program.arguments())
    expected = outcome(program.module.forward, *program.arguments())
    exact = in_float64(lambda *arguments: outcome(program.module.forward, *arguments), *program.arguments())
    assert_accurate(actual, expected, exact, rtol=1e-4, atol=1e-5)
    for ours, theirs in zip(actual[0], expected[0], strict=True):
        assert (ours.squeeze().stride(), ours.requires_grad) == (
            theirs.squeeze().stride(),
            theirs.requires_grad,
        )
    return reports[0]


@with_seeds(FAMILIES)
def test_respelt_code_still_fuses(family, seed):
    rng, subject, program = start(family, seed)
    for _ in range(rng.randint(2, 6)):
        assert program.change(programs.respell, rng, subject.unpromised)
    report = run_beside_eager(subject, program)
    assert collections.Counter(match.pattern for match in report.matches) == collections.Counter(
        subject.patterns
    ), report


@with_seeds(FAMILIES, quick=1)
def test_code_respelt_with_einops_still_fuses(family, seed):
    rng, subject, program = start(family, seed)
    for _ in range(rng.randint(2, 4)):
        assert program.change(programs.respell_with_einops, rng)
    report = run_beside_eager(subject, program)
    assert sorted(match.pattern for match in report.matches) == sorted(subject.patterns), report


@with_seeds([*FAMILIES, loops])
def test_edited_code_equals_eager(family, seed):
    rng, subject, program = start(family, seed, may_train=True)
    kinds = [*programs.EDIT_KINDS, programs.stop_its_gradient]
    edits = rng.randint(1, 2)
    while len(program.history) < edits:
        program.change(rng.choice(kinds), rng)
    program.change(programs.respell, rng)
    run_beside_eager(subject, program)
