"""`fusion_backend.ops` on DTensors."""

import contextlib

import pytest
import torch
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode

from fusion_backend import ops
from fusion_backend.testing import interpret, record_launches
from tests.support.attention.caches import decode_inputs
from tests.support.mhc.post import post_inputs
from tests.support.mhc.spellings import mhc_inputs
from tests.support.ranks import assert_same, results_and_gradients, spread
from tests.support.running import compiled, left_to_inductor

R, S0, S1, S2, S3 = Replicate(), *map(Shard, range(4))


def trained(tensors):
    return [t.float().requires_grad_() for t in tensors]


def randn(*shapes):
    return lambda: trained(map(torch.randn, shapes))


def pre(*args):
    return ops.mhc_pre_big_fuse(*args, sinkhorn_repeat=2)


def pre_inputs(*tokens):
    return lambda: trained(mhc_inputs(*tokens, hidden=8))


def post(*tokens):
    return lambda: trained(post_inputs(*tokens, hidden=8))


def decode(heads):
    return lambda: decode_inputs((9, 3, 0), 12, heads, 16, torch.float32)


def einsum(expr):
    return lambda a, b, c=None: ops.einsum(expr, a, b, c=c)


# The function, its inputs, their placements, the first result's placement, and whether it communicates.
CASES = {
    "pre by sequence": (pre, pre_inputs(2, 4), [S1], S1, False),
    "pre by uneven tokens": (pre, pre_inputs(2, 3), [S1], S1, False),
    "pre with an idle rank": (pre, pre_inputs(1), [S0], S0, False),
    "pre by width": (pre, pre_inputs(2), [S2, S1], R, True),
    "pre on a grid": (pre, pre_inputs(3, 6), [[S1, S0]], S1, False),
    "post by batch": (ops.mhc_post, post(2, 3), [S0, S0, R, S0], S0, False),
    "post by width": (ops.mhc_post, post(3), [S1, S2], S2, False),
    "post by stream": (ops.mhc_post, post(2), [R, S1], R, True),
    "attention by head": (ops.attention, decode((4, 2)), [S1, S2, S2, S2, S2], S1, False),
    "attention by uneven batch": (ops.attention, decode((4, 2)), [R, S0, S0, S0, S0], S0, False),
    "attention with one cache head": (ops.attention, decode((4, 1)), [S1], R, True),
    "attention by cached token": (ops.attention, decode((4, 2)), [R, S1, S1, S1, S1], R, True),
    "einsum by head": (einsum("bhr,hdr->bhd"), randn((3, 2, 8), (2, 5, 8), (5,)), [S1, S0], S1, False),
    "einsum by a summed index": (
        einsum("bmk,bnk->mn"),
        randn((3, 4, 8), (3, 5, 8)),
        [S0, S0],
        Partial(),
        False,
    ),
    "einsum adds once": (einsum("mk,nk->mn"), randn((4, 8), (5, 8), (4, 5)), [S1, S1], R, True),
    "einsum broadcasts": (einsum("bmk,bnk->bmn"), randn((1, 4, 8), (2, 5, 8)), [R, S0], S0, False),
    "einsum on a diagonal": (einsum("iik,nk->in"), randn((4, 4, 8), (5, 8)), [S0], R, True),
    "matmul by column": (ops.matmul_persistent, randn((3, 8), (8, 6), (6,)), [R, S1, S0], S1, False),
    "matmul by depth": (ops.matmul_persistent, randn((3, 8), (8, 6)), [S1, S0], R, True),
    "log_softmax by row": (ops.log_softmax, randn((3, 6)), [S0], S0, False),
    "log_softmax along the row": (ops.log_softmax, randn((3, 6)), [S1], R, True),
    "mean": (lambda x: ops.mean_dim(x, 0), randn((2, 3, 5)), [S2], S1, False),
}
TRACED = ["pre by uneven tokens"]


def check(name, compile_kwargs):
    function, make, placements, placed, communicates = CASES[name]
    inputs = make()
    expected = results_and_gradients(function, *inputs)
    communication = CommDebugMode()
    if compile_kwargs is not None:
        function, communication = (
            compiled(function, fullgraph=True, **compile_kwargs),
            contextlib.nullcontext(),
        )

    def watched(*args):
        with communication:
            results = function(*args)
        assert (results[0] if isinstance(results, tuple) else results).placements[0] == placed
        return results

    with interpret(), left_to_inductor(run_eagerly=True), record_launches() as launched:
        assert_same(results_and_gradients(watched, *spread(inputs, *placements)), expected)
    if compile_kwargs is None:
        assert bool(communication.get_total_counts()) == communicates
    return len(launched)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.quick(11)
def test_each_rank_runs_the_kernel_on_its_shard(name, ranks):
    launches = ranks.run(check, name, None)
    assert launches[0]
    assert launches[1] or "idle" in name


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "name", [name if name in TRACED else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_the_rules_trace_without_a_break(name, dynamic, ranks):
    assert ranks.run(check, name, {"dynamic": dynamic})[0]


def mix_plain_tensors_in():
    x, *weights = mhc_inputs(2)
    with pytest.raises(TypeError, match="residual is a DTensor, so fn must be one too"):
        ops.mhc_pre_big_fuse(*spread([x], S0), *weights)


def test_a_plain_tensor_among_dtensors_is_named(ranks):
    ranks.run(mix_plain_tensors_in)
