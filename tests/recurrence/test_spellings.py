"""Each way to write a recurrence becomes the one op, and what only looks like one does not."""

import re

import pytest
import torch

import fusion_backend
from fusion_backend._torch.pytree import tree_leaves
from fusion_backend.testing import assert_fuses
from tests.support.recurrence.spellings import LOOKALIKES, SPELLINGS, qwen_chunks, tensors
from tests.support.running import INTERPRET, assert_gradients

pytestmark = pytest.mark.usefixtures("left")


def tensors_only(function):
    return lambda *args: [leaf for leaf in tree_leaves(function(*args)) if leaf is not None]


@pytest.mark.quick(2)
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_fuses_with_eagers_results_and_gradients(name, device):
    function, names, sizes = SPELLINGS[name]
    args = tensors(names, device=device, **sizes)
    report = assert_gradients(
        tensors_only(fusion_backend.recurrence(function)), *args, patterns=["recurrence"], fullgraph=True
    )
    assert not report.misses
    assert any(kernel.name.startswith("recurrence") for kernel in report.kernels)


@pytest.mark.quick(1)
@pytest.mark.parametrize("name", ["no loop", "a cumulative sum", "Qwen3.5 from a state", "GLA"])
def test_the_results_keep_their_structure_and_strides(name, device):
    function, names, sizes = SPELLINGS[name]
    args = [x.detach() for x in tensors(names, device=device, **sizes)]
    report = assert_fuses(
        fusion_backend.recurrence(function), *args, patterns=["recurrence"], rtol=1e-4, atol=1e-5
    )
    assert type(report.output) is type(function(*args))


def test_the_kernels_absorb_norms_scales_casts_and_shared_heads(device, layers):
    def layer(q, k, v, g, beta):
        return fusion_backend.recurrence(qwen_chunks)(
            q.repeat_interleave(2, 2), k.repeat_interleave(2, 2), v, g, beta
        )

    args = [x.detach() for x in tensors("shared shared v g beta", device=device, dtype=torch.bfloat16)]
    report = fusion_backend.explain(layer, options=INTERPRET, fullgraph=True)(*args)
    [found] = layers
    assert (found.key_heads, found.query_epsilon, found.key_epsilon, found.scale) == (2, 1e-6, 1e-6, 0.25)
    assert [*dict(found.dtypes).values(), found.out_dtype] == [x.dtype for x in (*args, args[2])]
    for ours, exact in zip(report.output, layer(*(x.float() for x in args)), strict=True):
        assert (ours - exact).norm() < 0.006 * exact.norm()


@pytest.mark.quick(4)
@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike_runs_as_written_and_its_miss_says_why(name, device):
    function, names, reason = LOOKALIKES[name]
    args = tensors(names, length=3, device=device)
    report = fusion_backend.explain(fusion_backend.recurrence(function), options=INTERPRET)(*args)
    assert "recurrence" not in [match.pattern for match in report.matches]
    assert re.search(reason, next(miss.reason for miss in report.misses if miss.pattern == "recurrence"))
    torch.testing.assert_close(report.output, function(*args), atol=1e-4, rtol=1e-4)
