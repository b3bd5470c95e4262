"""What only a GPU shows: whole models, races, streams, large offsets and CUDA graphs."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from fusion_backend import ops
from fusion_backend.lowerings.attention.sdpa import attention
from fusion_backend.lowerings.invariant import tiles
from fusion_backend.testing import assert_accurate, assert_batch_invariant
from tests.support.invariant import models
from tests.support.invariant.planning import replanned
from tools.cases.invariant import CACHED, CAPACITY, llama

pytestmark = pytest.mark.gpu

MODELS = ["llama", "gpt2", "attention_block"]
SIZES = [1, 2, 3, 8, 33, 256]
START = "spawn"


def in_new_processes(*jobs):
    context = multiprocessing.get_context(START)
    with ProcessPoolExecutor(min(len(jobs), os.cpu_count()), context) as pool:
        results = [pool.submit(models.digests, *job) for job in jobs]
        return {key: digest for result in results for key, digest in result.result().items()}


@pytest.mark.parametrize("name", MODELS)
def test_a_sample_has_the_same_bits_in_any_batch_compile_and_process(name):
    found = in_new_processes(
        *((name, [size], False) for size in SIZES), (name, SIZES[1:], True), (name, [1], True)
    )
    assert len(set(found.values())) == 1, found


@pytest.mark.parametrize("name", MODELS)
def test_plain_inductor_is_not_invariant(name):
    found = in_new_processes((name, [1], False, False), (name, [256], False, False))
    assert len(set(found.values())) > 1


def test_a_token_has_the_same_logits_from_prefill_and_decode():
    positions = [0, 1, 63, 255, 256, 1000, CACHED - 1]
    prefilled, decoded = models.prefill_and_decode(llama(), CACHED, positions, CAPACITY, batch=3)
    assert torch.equal(prefilled, decoded), (prefilled != decoded).sum(1)


@pytest.mark.parametrize(
    ("dtype", "depth"),
    [(torch.bfloat16, 128), (torch.float16, 256), (torch.float32, 64), (torch.float32, 128)],
)
def test_attention_repeats_its_bits_and_decodes_as_it_prefills(dtype, depth):
    q, k, v = (torch.randn(4, heads, 1100, depth, device="cuda", dtype=dtype) for heads in (32, 8, 8))
    mask = torch.ones(1100, 1100, device="cuda", dtype=torch.bool).tril()[None, None]
    prefill = attention(q, k, v, None, True, 0.1)
    for _ in range(20):
        assert torch.equal(attention(q, k, v, None, True, 0.1), prefill)
        assert torch.equal(attention(q, k, v, mask, False, 0.1), prefill)
        assert torch.equal(
            attention(q[:, :, 999:1000], k, v, mask[:, :, 999:1000], False, 0.1), prefill[:, :, 999:1000]
        )
    eager, oracle = (
        F.scaled_dot_product_attention(
            *(t[:1].to(d) for t in (q, k, v)), is_causal=True, scale=0.1, enable_gqa=True
        )
        for d in (dtype, torch.float64)
    )
    assert_accurate(prefill[:1], eager, oracle)


@pytest.mark.parametrize("length", [32000, 50257, 2**18, 2**18 + 1])
def test_softmax_repeats_its_bits_on_two_streams_and_when_no_chunk_waits(length, monkeypatch):
    x = torch.randn(2, 300, length, device="cuda")
    expected = [ops.log_softmax(own) for own in x]
    assert_accurate(expected[0], x[0].log_softmax(-1), x[0].double().log_softmax(-1))
    streams = [torch.cuda.Stream() for _ in x]
    for polls in (tiles.POLLS, 1):
        monkeypatch.setattr(tiles, "POLLS", polls)
        with replanned():
            torch.cuda.synchronize()
            same = []
            for turn in range(40):  # Each stream's workspace last held the other input's sums.
                with torch.cuda.stream(streams[turn // 2 % 2]):
                    same.append((ops.log_softmax(x[turn % 2]) == expected[turn % 2]).all())
            torch.cuda.synchronize()
        assert all(same)


@pytest.mark.parametrize("function", [ops.log_softmax, ops.mean_dim])
def test_offsets_past_two_to_the_31_on_a_side_stream(function):
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.randn(2**17 + 8, 2**14, device="cuda", dtype=torch.bfloat16)
        assert torch.equal(function(x, 1)[-2:], function(x[-2:], 1))
        assert torch.equal(function(x, 0)[..., -2:], function(x[:, -2:].contiguous(), 0))


def test_a_stride_past_two_to_the_31():
    x = torch.randn(2, 8, 2**28 + 16, device="cuda", dtype=torch.bfloat16)
    assert torch.equal(ops.mean_dim(x, 1)[:, -4:], ops.mean_dim(x[..., -4:].contiguous(), 1))


def test_pointwise_code_rounds_alike_in_any_batch_and_in_cuda_graphs():
    weight = torch.randn(512, 512, device="cuda", dtype=torch.bfloat16) / 20

    def block(x):
        y = F.silu(F.layer_norm(x, (512,)) @ weight) * x / 3.0 + x
        return F.gelu(y.float() * y + 0.1).to(x.dtype).softmax(-1) * y

    options = models.INVARIANT | {"triton.cudagraphs": True}
    x = torch.randn(2, 512, device="cuda", dtype=torch.bfloat16)
    assert_batch_invariant(torch.compile(block, backend="fusion", options=options), x, sizes=(255, 256, 2049))
