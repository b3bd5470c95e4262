"""DDP and FSDP2 train an mHC model to the result of one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from fusion_backend import listening
from fusion_backend.testing import record_launches
from tests.support.mhc.module import Model
from tests.support.mhc.post import CHAIN
from tests.support.ranks import WORLD, assert_same, gathered, mesh
from tests.support.running import INTERPRET, left_to_inductor


def trained(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return [gathered(parameter).detach() for parameter in model.parameters()]


def with_ddp(model, options):
    # Buckets so small that Dynamo would cut each block between its norm and its product.
    wrapped = DistributedDataParallel(model, bucket_cap_mb=0.002)
    return torch.compile(wrapped, backend="fusion", options=options)


def with_fsdp(model, options):
    for layer in model.layers:
        layer.compile(backend="fusion", options=options)
        fully_shard(layer, mesh=mesh())
    return fully_shard(model, mesh=mesh())


def train(engine, options, inductor):
    model, batches = Model(), torch.randn(3, WORLD, 3, 4, 8)
    start = [parameter.detach().clone() for parameter in model.parameters()]
    expected = trained(copy.deepcopy(model), batches)
    graphs = torch._dynamo.utils.counters["aot_autograd"]["total"]
    with (
        pytest.MonkeyPatch.context() as patch,
        left_to_inductor(run_eagerly=not inductor),
        listening.collecting() as report,
        record_launches() as launched,
    ):
        patch.setattr(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 1024)
        actual = trained(engine(model, INTERPRET | options), batches[:, dist.get_rank()])
    assert_same(*([p - before for p, before in zip(own, start, strict=True)] for own in (actual, expected)))
    graphs = torch._dynamo.utils.counters["aot_autograd"]["total"] - graphs
    return sorted(m.pattern for m in report.matches), {launch.kernel.name for launch in launched}, graphs


INDUCTOR = [False, pytest.param(True, marks=pytest.mark.slow)]


@pytest.mark.parametrize("inductor", INDUCTOR)
def test_ddp_keeps_every_block_and_its_buckets(inductor, ranks):
    for matches, kernels, graphs in ranks.run(train, with_ddp, {"fusion.verify": inductor}, inductor):
        assert matches == sorted(CHAIN)
        assert "mhc_post_backward" in kernels
        assert graphs > 1


@pytest.mark.parametrize("inductor", INDUCTOR)
@pytest.mark.slow
def test_fsdp2(inductor, ranks):
    for matches, kernels, graphs in ranks.run(train, with_fsdp, {}, inductor):
        assert matches == sorted(["mhc_pre", "mhc_post"] * graphs)
        assert "mhc_post_backward" in kernels


@pytest.mark.slow
def test_ddp_with_nothing_to_fuse_is_cut_as_ever(ranks):
    disabled = {"fusion.disable": [*CHAIN, "einsum"]}
    for matches, kernels, graphs in ranks.run(train, with_ddp, disabled, False):
        assert (matches, kernels) == ([], set())
        assert graphs > 1
