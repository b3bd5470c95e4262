"""This backend and plain Inductor may use one cache folder, and neither is served the other's code."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache, run_and_get_code

from fusion_backend import ops
from fusion_backend.testing import interpret, through_inductor
from tests.support.running import gradients


def lookup(table, ids):
    return table[ids]


def backward_code(backend, **kwargs):
    torch.compiler.reset()
    inputs = torch.randn(5, 3, requires_grad=True), torch.tensor([1, 1, 4])
    fast = torch.compile(lookup, backend=backend, **kwargs)
    actual, modules = run_and_get_code(gradients, fast, *inputs)
    torch.testing.assert_close(actual, gradients(lookup, *inputs))
    return modules[-1]


@pytest.mark.parametrize("first", ["fusion", "inductor"])
@pytest.mark.quick(1)
def test_each_backend_gets_its_own_backward_pass(first):
    order = [first, *{"fusion", "inductor"} - {first}]
    with fresh_cache():
        for is_warm in (False, True):
            for backend in order:
                counters.clear()
                code = backward_code(backend, options={"deterministic": True})
                assert ("add_in_order" in code) == (backend == "fusion")
                assert counters["aot_autograd"]["autograd_cache_hit"] == is_warm


@pytest.mark.slow
def test_the_option_is_not_served_what_inductors_own_setting_compiled():
    with fresh_cache():
        with torch._inductor.config.patch(deterministic=True):
            backward_code("fusion")
        assert "add_in_order" in backward_code("fusion", options={"deterministic": True})


def test_plain_inductor_lowers_an_op_alike_before_and_after_this_backend_has_run():
    with interpret(), through_inductor() as modules:
        for backend in ("fusion", "inductor"):
            torch.compile(lambda x: ops.log_softmax(x), backend=backend)(torch.randn(2, 8))
    assert ["@triton.jit" in module for module in modules] == [True, False]
