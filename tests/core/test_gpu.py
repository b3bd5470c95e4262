"""What only a GPU shows of the ecosystem's habits."""

import concurrent.futures

import pytest
import torch

from fusion_backend import explain
from fusion_backend.testing import assert_accurate, in_float64
from tests.mhc.spellings import mhc_inputs
from tests.mhc.test_post import layers, post_inputs, post_step

pytestmark = pytest.mark.gpu


def test_the_profiler_shows_the_reports_kernel_names():
    inputs = mhc_inputs(64, hidden=256, device="cuda")
    fast = torch.compile(layers, backend="fusion")
    fast(*inputs, 1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        fast(*inputs, 1)
        torch.cuda.synchronize()
    shown = {event.name for event in profile.events() if "mhc" in event.name}
    assert shown == {kernel.name for kernel in explain(layers)(*inputs, 1).kernels} != set()


def test_two_threads_compile_and_run_at_once():
    def work(hidden):
        inputs = [t.cuda() for t in post_inputs(33, hidden=hidden)]
        fast = torch.compile(post_step, backend="fusion", dynamic=False)
        for _ in range(20):
            assert_accurate(fast(*inputs), post_step(*inputs), in_float64(post_step, *inputs))

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(work, [128, 384]))
