"""mHC blocks whose batch might be taken for streams."""

import torch
import torch.nn.functional as F

from tests.support.mhc.post import SPELLINGS, post_inputs, post_step
from tests.support.mhc.spellings import (
    block,
    gates,
    mhc_inputs,
    multiply_and_sum,
    product_then_norm,
    sinkhorn,
)

pre_step = block(normalise=lambda logits: sinkhorn(logits, 1))


def halves(*shapes):
    return [torch.randn(shape).bfloat16() for shape in shapes]


def with_a_gain_per_sample(x, gain, w, *rest):
    return block(lambda x, w: F.rms_norm(x.flatten(1).float(), (32,)) * gain @ w.T)(x, w, *rest)


def with_a_shift_per_sample(x, shift, w, scale, base, factor=0.3):
    pre, _, comb = gates(product_then_norm(x, w) + shift * factor, scale, base, 4)
    return sinkhorn(comb, 1), multiply_and_sum(pre, x)


def with_a_modulated_norm(x, gain, *weights):
    return F.rms_norm(pre_step(x, *weights)[2], (8,)) * (1 + gain) + gain


def without_comb(x, y, *weights):
    post, _, mixed = pre_step(x, *weights)
    return mixed, SPELLINGS["without comb"](y, x, post, None)


def pre_inputs(width):
    x, *weights = mhc_inputs(4, hidden=8)
    return [x, *halves((4, width))], weights


# A function, what it fuses, and its inputs: those with a batch of 4, and the shared ones.
CASES = {
    "a gated vector": (lambda h, g, v: h + g[:, None] * v, [], lambda: (halves((4, 8), 4), halves(8))),
    "a gated vector and a product": (
        lambda a, g, w, v: a @ w + g[:, None] * v,
        [],
        lambda: (halves((4, 4), 4), halves((4, 8), 8)),
    ),
    "a post step": (post_step, ["mhc_post"], lambda: (post_inputs(4, hidden=8), [])),
    "a post step without comb": (without_comb, ["mhc_post", "mhc_pre"], lambda: pre_inputs(8)),
    "a gain per sample": (with_a_gain_per_sample, [], lambda: pre_inputs(32)),
    "a shift per sample": (with_a_shift_per_sample, ["mhc_pre"], lambda: pre_inputs(24)),
    "a modulated norm": (with_a_modulated_norm, ["mhc_pre"], lambda: pre_inputs(8)),
}
