"""Compares our error with eager's where the inputs are random, so that eager's may be tiny by luck."""

import functools
import math

import torch
from torch.utils._pytree import tree_leaves

from fusion_backend.testing import assert_accurate, in_float64

ENOUGH = 32  # rounding errors, for the largest to be a steady measure of their size


def assert_as_accurate_as_eager(fused, eager, *inputs):
    """`assert_accurate`, with eager's largest error taken over at least `ENOUGH` elements.

    Of two equally accurate numbers, one has twice the other's error three times in ten. So a small tensor that
    fails is stacked with eager's values at nearby inputs, and is then judged as an element of a large one is.
    """

    @functools.cache
    def references(trial):
        results = eager(*_nearby(inputs, trial)), in_float64(eager, *_nearby(inputs, trial))
        return list(zip(*map(tree_leaves, results), strict=True))

    results = tree_leaves(fused(*_nearby(inputs, 0)))
    for at, (ours, (theirs, exact)) in enumerate(zip(results, references(0), strict=True)):
        try:
            assert_accurate(ours, theirs, exact, rtol=1e-4, atol=1e-5)
        except AssertionError as error:
            print(f"result {at} failed alone: {error}")
            assert ours.dtype == theirs.dtype
            trials = [references(trial)[at] for trial in range(math.ceil(ENOUGH / max(theirs.numel(), 1)))]
            theirs, exact = map(torch.stack, zip(*trials, strict=True))
            assert_accurate(torch.cat([ours[None], theirs[1:]]), theirs, exact, rtol=1e-4, atol=1e-5)


def _nearby(inputs, trial):
    """Copies of `inputs`. After trial 0, those with gradients are up to 5% smaller, which changes each rounding."""
    generator = torch.Generator().manual_seed(trial)
    copies = [tensor.detach().clone() for tensor in inputs]
    for copy, tensor in zip(copies, inputs, strict=True):
        if trial and tensor.requires_grad:
            copy *= 1 - torch.rand(copy.shape, generator=generator) / 20
        copy.requires_grad_(tensor.requires_grad)
    return copies
