"""Checkpoints and hooks around a compiled call, the first one too, change what they change in eager."""

import functools

import pytest
import torch
from torch._subclasses import FakeTensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from fusion_backend import listening
from fusion_backend.testing import assert_accurate, in_float64
from tests.support.properties.subjects import FAMILIES, start, with_seeds
from tests.support.running import compiled, gradients


def checkpointed(function, *inputs):
    return checkpoint(function, *inputs, use_reentrant=False)


def selectively_checkpointed(function, *inputs):
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    return checkpoint(function, *inputs, use_reentrant=False, context_fn=contexts)


def offloaded(function, *inputs):
    """What was saved comes back in other memory."""

    def pack(tensor):
        assert not isinstance(tensor, FakeTensor)
        return [tensor.detach().clone()]

    with saved_tensors_hooks(pack, lambda packed: packed[0]):
        return function(*inputs)


def with_hooks_on_gradients(function, *inputs):
    """A hook that ran twice, or not at all, would show.

    Under any `torch.compile`, a hook on a result misses the gradient that comes through another result, as a new
    state's does through the output. So only the first result gets one.
    """
    inputs = [tensor.clone() for tensor in inputs]
    results = function(*inputs)
    for tensor in (*inputs, results[0]):
        if tensor.requires_grad:
            tensor.register_hook(lambda gradient: gradient if gradient is None else gradient * -2)
    return results


RECOMPUTING = [checkpointed, selectively_checkpointed]


@with_seeds(FAMILIES, quick=1, seeds=4)
@pytest.mark.quick(2)
def test_any_checkpoints_and_hooks_around_the_call(family, seed, calls):
    rng, subject, program = start(family, seed, trains=1)
    drawn = rng.sample([rng.choice(RECOMPUTING), offloaded, with_hooks_on_gradients], rng.randint(1, 3))
    print(program, [surrounding.__name__ for surrounding in drawn])

    def trained(function, surroundings, *inputs):
        def on_copies(*inputs):
            """A checkpoint cannot repeat a write to its inputs."""
            return function(*(tensor.clone() for tensor in inputs))

        surrounded = functools.reduce(lambda inner, s: functools.partial(s, inner), surroundings, on_copies)
        return gradients(surrounded, *inputs)

    eager, inputs = program.module.forward, program.arguments()
    fused = compiled(eager)
    with subject.registration, listening.collecting() as report:
        first, second = (trained(fused, drawn, *inputs) for _ in range(2))
    assert sorted(match.pattern for match in report.matches) == sorted(subject.patterns), report
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
    once = [s for s in drawn if s not in RECOMPUTING]  # The float64 mode does not reach a second run.
    exact = in_float64(functools.partial(trained, eager, once), *inputs)
    assert_accurate(first, trained(eager, drawn, *inputs), exact, rtol=1e-4, atol=1e-5)
