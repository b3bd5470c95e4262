"""Programs of each family that fuse, for the tests that change them at random."""

import contextlib
import random
from dataclasses import dataclass, field

import pytest
import torch

from tests.support import convolutions, heads, moe, projections
from tests.support.attention import blocks
from tests.support.attention import spellings as attention
from tests.support.attention.caches import decode_inputs
from tests.support.contractions import LONG_SUMS, PER_HEAD
from tests.support.mhc import post
from tests.support.mhc import spellings as mhc
from tests.support.mhc.relatives import RELATIVES
from tests.support.patterns import registered, rms_norm, swiglu
from tests.support.properties import programs
from tests.support.recurrence.spellings import tensors
from tests.support.recurrence.steps import STEPS


@dataclass
class Subject:
    function: object
    inputs: list
    patterns: list
    unpromised: frozenset = frozenset()  # respellings that it need not see through
    registration: object = field(default_factory=contextlib.nullcontext)
    may_train: bool = True  # not if it writes to its inputs

    def expected(self, program):
        """The patterns that fuse in a respelling of the function."""
        return self.patterns


class TwoLayers(Subject):
    def expected(self, program):
        """As the manual says, a post step is not joined to the next pre step if its streams lie among the tokens.

        A respelling can lead to that, since the residual takes its memory order from the gates.
        """
        [cast] = (node for node in program.original.nodes if node.name == "x")
        token, stream, column = program.values()[cast.args[0].name].stride()
        return ["mhc_pre", "mhc_post"] * 2 if stream > token > column else self.patterns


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
    return TwoLayers(lambda *inputs: post.layers(*inputs, pre=pre), inputs, post.CHAIN)


def decoding(rng):
    names = sorted(attention.SPELLINGS.keys() - {"garbage_and_nan_zeroed"})  # Masked NaNs need not spread.
    function, prepare = attention.SPELLINGS[rng.choice(names)]
    inputs = prepare(*decode_inputs((15, 7), capacity=16, size=16, dtype=torch.float32))
    may_train = function is not attention.updated_in_place
    return Subject(function, inputs, ["quantized_attention"], may_train=may_train)


def plain_attention(rng):
    function, prepare = blocks.BLOCKS[rng.choice(sorted(blocks.BLOCKS))]
    queries, keys = rng.choice([(16, 16), (2, 16), (9, 20)])
    return Subject(function, prepare(*blocks.operands(queries, keys)), ["attention"])


def head(rng):
    others = {"looped", "looped_logsumexp", "entropy_in_chunks", "padded_labels"}  # loops, and a slow import
    function = heads.SPELLINGS[rng.choice(sorted(heads.SPELLINGS.keys() - others))]
    return Subject(function, heads.head_inputs(depth=rng.choice([16, 37])), [heads.NAME])


def contraction(rng):
    if rng.random() < 0.5:
        name = rng.choice(sorted(LONG_SUMS.keys() - {"flattened"}))  # Some layouts make that a plain product.
        return Subject(LONG_SUMS[name], [*torch.randn(2, 4, 4, 16)], ["einsum"])
    return Subject(PER_HEAD["merged_heads"], [torch.randn(4, 4, 16), torch.randn(4, 16, 16)], ["einsum"])


def recurrent_step(rng):
    function, names = STEPS[rng.choice(["Kimi", "commuted", "einsum", "retention"])]  # The others write.
    inputs = tensors(names, length=1, heads=2, keys=4, values=rng.choice([4, 6]))
    return Subject(function, [tensor.detach() for tensor in inputs], ["recurrence"])


def short_convolution(rng):
    function = convolutions.SPELLINGS[rng.choice(sorted(convolutions.SPELLINGS))]
    inputs = convolutions.inputs(tokens=rng.choice([9, 24]))
    # As the manual says, the tokens are not followed through a reshape.
    return Subject(function, inputs, ["short_convolution"], unpromised=frozenset({"rearranged_and_back"}))


def gathered_experts(rng):
    function = moe.GATHERED[rng.choice(sorted(moe.GATHERED))]
    inputs = moe.inputs(4, 4, rng.choice([2, 4]), width=8, inner=rng.choice([4, 8]), dtype=torch.float32)
    return Subject(function, inputs, ["experts"])


def sorted_experts(rng):
    """A grouped product takes only bfloat16, so there are enough elements for the largest error to be steady."""
    block = moe.SORTED[rng.choice(sorted(moe.SORTED))]

    def function(*inputs):
        return block(*(tensor.bfloat16() for tensor in inputs[:-1]), inputs[-1])

    *floats, ids = moe.inputs(16, 4, rng.choice([2, 4]), width=32, inner=16)
    return Subject(function, [*(tensor.float() for tensor in floats), ids], ["experts"])


def projection(rng):
    """It fuses only in inference, so it is not among the `FAMILIES`."""
    tokens = rng.choice([(1, 1), (2, 1), (2, 2)])
    if rng.random() < 0.5:
        inputs = projections.mlp_inputs(*tokens, columns=rng.choice([16, 32]), width=16)
        return Subject(rng.choice(projections.MLPS), inputs, ["projection"])
    rotate = rng.choice([projections.by_halves, projections.by_pairs, projections.after_a_norm])
    write = rng.choice([projections.by_index_copy, projections.by_assignment])
    function = projections.queries_keys_values(rotate, write, is_one_weight=rng.random() < 0.5)
    inputs = projections.attention_inputs(*tokens, width=16, heads=(2, 2), size=8)
    return Subject(function, inputs, ["projection"], may_train=False)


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


FAMILIES = [
    *(pre_step, post_step, relative, two_layers),
    *(decoding, plain_attention, head, contraction, users_pattern),
    *(recurrent_step, short_convolution, gathered_experts, sorted_experts),
]
SEEDS, FEWER_SEEDS = 100, {plain_attention: 25, head: 25, recurrent_step: 12, short_convolution: 12}
FEWER_SEEDS |= {gathered_experts: 12, sorted_experts: 12, projection: 12}


def with_seeds(families, quick=2, seeds=SEEDS):
    """The first `quick` seeds of each family run without `-m slow`."""
    cases = [
        pytest.param(family, seed, marks=[pytest.mark.slow] * (seed >= quick))
        for family in families
        for seed in range(min(seeds, FEWER_SEEDS.get(family, seeds)))
    ]
    return pytest.mark.parametrize(("family", "seed"), cases)


def start(family, seed, trains=0.0):
    """`trains` is the chance that inputs need gradients."""
    rng = random.Random(f"{family.__name__} {seed}")
    torch.manual_seed(seed)
    subject = family(rng)
    if trains and rng.random() < trains and subject.may_train:
        floats = [t for t in subject.inputs if isinstance(t, torch.Tensor) and t.dtype == torch.float32]
        for tensor in floats:
            tensor.requires_grad_(rng.random() < 0.7)
        if trains == 1:
            rng.choice(floats).requires_grad_()
    return rng, subject, programs.Program(subject.function, *subject.inputs)
