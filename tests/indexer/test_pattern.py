"""What fuses as an indexer, and that it keeps eager's values."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fusion_backend
from fusion_backend.patterns.indexer import d, h, indexer, s, t
from fusion_backend.skeleton import Hole, Sum, skeleton
from fusion_backend.testing import assert_batch_invariant, assert_fuses, record_launches
from tests.support import indexers
from tests.support.formats import assert_reads_in_place
from tests.support.indexers import SPELLINGS, by_matmul, by_sum, causal, head_scores, inputs, masked
from tests.support.running import INTERPRET, assert_gradients, compiled

NAME = ["indexer"]
pytestmark = pytest.mark.usefixtures("left")


def fuses(function, *args):
    return assert_fuses(function, *args, patterns=NAME, atol=1e-5)


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.quick(3)
def test_each_spelling_is_one_kernel(name, device):
    report = fuses(SPELLINGS[name], *inputs(device=device))
    assert [kernel.name for kernel in report.kernels] == ["products_walking"]
    assert not report.misses


@pytest.mark.parametrize(
    "sizes",
    [
        {"batch": 1, "queries": 1},
        {"keys": 1},
        {"heads": 6, "width": 24},
        {"heads": 130, "queries": 2, "batch": 1},
        {"batch": 4, "queries": 4, "keys": 4, "heads": 4, "width": 4},
        {"dtype": torch.float32, "width": 40},
        {"dtype": torch.float16, "width": 200},
    ],
    ids=str,
)
@pytest.mark.quick(2)
def test_odd_and_square_sizes(sizes, device):
    fuses(causal, *inputs(device=device, **sizes))


def test_no_keys():
    q, k, w = inputs(keys=0)
    assert compiled(by_sum)(q, k, w).shape == (2, 5, 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.quick(1)
def test_nan_and_infinity_are_eagers(dtype, device):
    q, k, w = inputs(dtype=dtype, device=device, queries=8)
    q[0, 2, 1, 3], k[0, 1, 0], k[1, 69, 5], w[1, 4, 2] = torch.nan, torch.inf, torch.nan, -torch.inf
    for function in (causal, SPELLINGS["additive_mask"]):
        result = fuses(function, q, k, w).output
        assert result.isnan().any()
        assert result.isfinite().any()


def test_masked_tiles_are_skipped_whatever_makes_the_mask():
    """The first sample's live keys lie in two tiles of 64, and the second has none."""
    q, k, w = inputs(queries=3, keys=400)
    mask = torch.zeros(2, 3, 400, dtype=torch.bool)
    mask[0, 0, 130:140] = mask[0, 2, 191:200] = True
    with mock.patch.object(
        np, "einsum", wraps=np.einsum
    ) as dots:  # The interpreter calls it once for each dot.
        fuses(masked, q, k, w, mask)
    assert dots.call_count == 2


def test_two_masks_keep_their_own_fills(device):
    def twice(q, k, w, mask):
        return torch.where(indexers.future(q, k), 7.0, masked(q, k, w, mask))

    fuses(twice, *inputs(device=device), torch.rand(2, 5, 70, device=device) < 0.5)


def test_a_mask_on_the_heads_hides_no_other_head(device):
    def some_heads(q, k, w):
        return head_scores(q, k).relu().masked_fill(w[..., None] < 0, 0.0).sum(2)

    fuses(some_heads, *inputs(device=device))


def test_views_are_read_in_place():
    q, k, w = inputs()
    q, k = q.transpose(1, 2).contiguous().transpose(1, 2), torch.cat([k, k], -1)[..., 1:17]
    with record_launches() as launched:
        fuses(causal, q, k, w[:1].expand_as(w))
    assert_reads_in_place(launched, (q,), (k,), (w,))


def test_one_graph_serves_all_sizes(device):
    fused = compiled(causal, dynamic=True)
    with fusion_backend.listening.collecting() as report:
        for sizes in ((2, 5, 70), (3, 9, 33)):
            given = inputs(*sizes, device=device)
            torch.testing.assert_close(fused(*given), causal(*given), atol=1e-4, rtol=1e-5)
    assert [match.pattern for match in report.matches] == NAME


@pytest.mark.parametrize(
    "function", [masked, lambda q, k, w, _: by_sum(q, k.detach(), w)], ids=["all", "detached"]
)
@pytest.mark.quick(1)
def test_gradients(function, device):
    given = inputs(keys=9, dtype=torch.float32, device=device, trains=True)
    assert_gradients(function, *given, torch.rand(2, 5, 9, device=device) < 0.7, patterns=NAME)


@pytest.mark.filterwarnings("error:.*not batch invariant")
def test_a_score_has_the_same_bits_in_any_batch_and_in_decoding(device):
    options = INTERPRET | {"fusion.batch_invariant": True}
    fused = torch.compile(by_matmul, backend=fusion_backend.backend, options=options)
    q, k, w = inputs(heads=8, device=device)
    with fusion_backend.listening.collecting() as report:
        assert_batch_invariant(fused, q, k, w, sizes=(3,))
        assert torch.equal(fused(q[:1, 2:3], k[:1, :33], w[:1, 2:3]), fused(q, k, w)[:1, 2:3, :33])
    assert {match.pattern for match in report.matches} == {"indexer"}


def test_float64_is_a_miss():
    given = inputs(dtype=torch.float64)
    [miss] = assert_fuses(SPELLINGS["einsum"], *given, patterns=[]).misses
    assert miss.pattern == "indexer"
    assert "float64" in miss.reason


LOOKALIKES = {
    "scores_are_returned": lambda q, k, w: ((each := (q @ k.mT[:, None]).relu()).sum(2), each),
    "attention": lambda q, k, w: (q[:, :, 0] @ k.mT).softmax(-1) @ k,
    "logsumexp": lambda q, k, w: (q[:, :, 0] @ k.mT).logsumexp(-1),
    "maximum_of_heads": lambda q, k, w: (q @ k.mT[:, None]).relu().amax(2),
}


@pytest.mark.parametrize("name", LOOKALIKES)
@pytest.mark.quick(2)
def test_a_lookalike_is_no_indexer(name):
    given = inputs(dtype=torch.float32)
    report = fusion_backend.explain(LOOKALIKES[name], options=INTERPRET)(*given)
    assert "indexer" not in {found.pattern for found in (*report.matches, *report.misses)}
    torch.testing.assert_close(report.output, LOOKALIKES[name](*given), atol=1e-4, rtol=1e-4)


def test_a_corrupted_skeleton_stops_it(monkeypatch):
    def without_a_batch(query: Hole, key: Hole, activation: Hole, masked: Hole):
        return masked(Sum(h, activation(Sum(d, query[s, h, d] * key[t, d]))[s, h, t]))[s, t]

    monkeypatch.setattr(indexer, "__dict__", vars(skeleton(without_a_batch)))
    assert_fuses(by_sum, *inputs(), patterns=["einsum"], atol=1e-5)


def test_a_perceptron_with_one_output_is_no_indexer():
    layers = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))
    assert not assert_fuses(lambda x: layers(F.silu(x)), torch.randn(5, 16), patterns=[], atol=1e-5).misses


def test_contractions_take_the_product_if_the_indexer_is_disabled():
    options = {"fusion.disable": NAME}
    report = fusion_backend.explain(by_matmul, options=INTERPRET | options)(*inputs())
    assert {match.pattern for match in report.matches} == {"einsum"}
