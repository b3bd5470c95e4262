"""Compiling runs none of the hooks and modes that surround the call."""

import functools

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from fusion_backend import explain
from tests.support.contractions import per_head, per_head_inputs
from tests.support.heads import head_inputs, loss
from tests.support.mhc.post import pre_step
from tests.support.mhc.spellings import mhc_inputs
from tests.support.patterns import registered, swiglu, swiglu_op, two
from tests.support.running import INTERPRET, gradients

pytestmark = pytest.mark.usefixtures("calls")


def attend(q, k, v):
    return (q @ k.mT).masked_fill(torch.ones(16, 16).triu(1) > 0, -torch.inf).softmax(-1) @ v


BLOCKS = {
    "attention": (attend, lambda: [torch.randn(1, 2, 16, 16) for _ in range(3)], {}),
    "mhc": (pre_step, lambda: mhc_inputs(3, dtype=torch.float32), {}),
    "contraction": (per_head, lambda: per_head_inputs(dtype=torch.float32), {}),
    "a user's pattern": (swiglu, two, {}),
    "head": (loss, head_inputs, {}),
    "invariance": (lambda x, y: (x @ y.T).mean(-1), two, {"fusion.batch_invariant": True}),
    "verify": (swiglu, two, {"fusion.verify": True}),
}


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.quick(2)
def test_a_checkpoint_around_the_first_call(name):
    function, make, options = BLOCKS[name]
    inputs = [tensor.requires_grad_(tensor.is_floating_point()) for tensor in make()]
    with registered(swiglu, replacement=swiglu_op):
        fused = torch.compile(function, backend="fusion", options=INTERPRET | options)
        actual = gradients(functools.partial(checkpoint, fused, use_reentrant=False), *inputs)
    torch.testing.assert_close(actual, gradients(function, *inputs), rtol=1e-4, atol=1e-4)


def with_a_hook(gate, up):
    """A graph that asks for a gradient is verified with autograd on."""
    result = swiglu(gate, up)
    gate.register_hook(torch.neg)
    return result


@pytest.mark.parametrize("function", [swiglu, with_a_hook])
@pytest.mark.quick(1)
def test_saved_tensor_hooks_see_the_same_in_the_first_call_as_in_the_second(function):
    inputs, seen = [tensor.requires_grad_() for tensor in two()], [[], []]
    fused = torch.compile(function, backend="fusion", options=INTERPRET | {"fusion.verify": True})
    with registered(swiglu, replacement=swiglu_op):
        for own in seen:
            with saved_tensors_hooks(lambda t, own=own: own.append((type(t), t.shape)) or t, lambda t: t):
                fused(*inputs)
    assert seen[0] == seen[1] != []


class Dispatches(TorchDispatchMode):
    """Like the modes of selective checkpointing, it lets the code inside be compiled."""

    def __init__(self):
        super().__init__()
        self.seen = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **kwargs or {})


def test_a_dispatch_mode_does_not_see_the_verification():
    fused = torch.compile(swiglu, backend="fusion", options=INTERPRET | {"fusion.verify": True})
    inputs, modes = two(), [Dispatches(), Dispatches()]
    with registered(swiglu, replacement=swiglu_op) as replaced:
        for mode in modes:
            with mode:
                fused(*inputs)
    assert replaced
    assert modes[0].seen == modes[1].seen


class NoFloat64(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        assert func is not torch.Tensor.double
        return func(*args, **kwargs or {})


def test_a_function_mode_does_not_see_the_verification():
    inputs = two()
    with registered(swiglu, replacement=swiglu_op), NoFloat64():
        report = explain(swiglu, options=INTERPRET | {"fusion.verify": True})(*inputs)
    assert [match.pattern for match in report.matches] == ["mine"]
