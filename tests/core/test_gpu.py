"""What only a GPU shows of the ecosystem's habits."""

import concurrent.futures

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from fusion_backend import explain
from fusion_backend.lowerings.attention.functions import attention_reference
from fusion_backend.testing import assert_accurate, in_float64
from tests.attention.caches import decode_inputs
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


@pytest.fixture
def first_of_two():
    """A mesh whose other rank is imagined. Blocks that need no communication give true results on it."""
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield dist.init_device_mesh("cuda", (2,))
    dist.destroy_process_group()


def decode(q, k, v, ks, vs):
    keys, values = ((c * s.unsqueeze(-1)).to(q.dtype).transpose(1, 2) for c, s in ((k, ks), (v, vs)))
    return F.scaled_dot_product_attention(q.unsqueeze(2), keys, values)


def test_sdpa_on_dtensors_fuses_by_head(first_of_two):
    inputs = decode_inputs((1024, 1024), 1024, (8, 8), 64, device="cuda")
    pairs = zip(inputs[:5], [Shard(1), *[Shard(2)] * 4], strict=True)
    report = explain(decode)(*(distribute_tensor(t, first_of_two, [p], src_data_rank=None) for t, p in pairs))
    assert [match.pattern for match in report.matches] == ["quantized_attention"], report
    expected = attention_reference(*inputs, 64**-0.5)[:, :4]
    torch.testing.assert_close(report.output.to_local()[:, :, 0], expected, atol=1e-2, rtol=1e-2)


def test_layers_on_dtensors_train_by_token(first_of_two):
    def model(*inputs):
        return layers(*inputs, 1, sublayer=torch.tanh)

    x, *weights = mhc_inputs(64, hidden=256, dtype=torch.float32, sigma=0.02, device="cuda")
    pairs = zip((x, *weights), [Shard(0), *[Replicate()] * 3], strict=True)
    sharded = [distribute_tensor(t, first_of_two, [p], src_data_rank=None).requires_grad_() for t, p in pairs]
    report = explain(model)(*sharded)
    assert len(report.matches) == 2, report
    own = [t.to_local().detach().requires_grad_() for t in sharded]
    actual = torch.autograd.grad(report.output.to_local().square().sum(), sharded)
    for ours, theirs in zip(actual, torch.autograd.grad(model(*own).square().sum(), own), strict=True):
        torch.testing.assert_close(ours.to_local(), theirs, rtol=1e-3, atol=1e-4 * theirs.abs().max().item())
