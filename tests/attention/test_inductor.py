"""The pattern inside Inductor's own generated module."""

import re

import pytest
import torch
import torch.nn.functional as F

from fusion_backend.testing import (
    assert_accurate,
    assert_fuses,
    in_float64,
    interpret,
    record_launches,
    through_inductor,
)
from tests.support.attention import spellings
from tests.support.attention.blocks import BLOCKS, learned, operands
from tests.support.attention.caches import TOLERANCE, assert_attends, decode_inputs
from tests.support.formats import FORMATS, attention_over, latent_inputs, whole_latent
from tests.support.running import compiled, gradients


def allocations(module):
    return re.findall(r"empty_strided_cpu\((\(.*?\)), \(.*?\), torch\.(\w+)\)", module)


def test_only_the_partial_results_and_the_output_are_allocated():
    with through_inductor() as modules:
        assert_fuses(spellings.with_sdpa, *decode_inputs(), patterns=["quantized_attention"], **TOLERANCE)
    assert allocations(modules[-1]) == [
        ("(2, 2, 2, 2, 2)", "float32"),
        ("(2, 2, 2, 2, 32)", "float32"),
        ("(2, 2, 2, 32)", "bfloat16"),
    ]
    assert "cpp_fused" not in modules[-1]


def test_a_cache_updated_in_place_is_not_copied():
    with through_inductor() as modules:
        assert_fuses(
            spellings.updated_in_place, *decode_inputs(), patterns=["quantized_attention"], **TOLERANCE
        )
    assert not [shape for shape, _ in allocations(modules[-1]) if "80" in shape]


def test_a_decode_loop_over_slices_compiles_twice():
    def step(q, k, v, ks, vs, n):
        keys, values = (spellings.heads_first(c[:, :n], s[:, :n], q.dtype) for c, s in ((k, ks), (v, vs)))
        return spellings.sdpa(q, keys, values)

    *inputs, used = decode_inputs((1,), 140)
    compiled = torch.compile(step, backend="fusion", options={"fusion.interpret": True})
    with through_inductor() as modules:
        for n in (5, 6, 7, 16, 64, 65, 139):
            assert_attends(compiled(*inputs, n), *inputs, used.fill_(n))
    assert len(modules) == 2
    assert all("attention_split" in module for module in modules)


def test_a_check_of_positions_alone_is_launched():
    def step(q, k, v, padding):  # `transformers` reads its mask so.
        batch, positions = torch.arange(len(q))[:, None, None, None], torch.arange(k.shape[2])
        return F.scaled_dot_product_attention(q, k, v, padding[batch, positions], enable_gqa=True)

    q, (k, v), padding = torch.randn(2, 4, 1, 16), torch.randn(2, 2, 2, 20, 16), torch.rand(2, 23) < 0.8
    for tensor, dim in ((k, 2), (v, 2), (padding, 1)):
        torch._dynamo.mark_dynamic(tensor, dim)
    options = {"fusion.batch_invariant": True}
    with through_inductor() as modules:
        assert_fuses(step, q, k, v, padding, patterns=["attention"], rtol=1e-4, atol=1e-5, options=options)
    assert "index_checks" in modules[-1]


def test_inductor_launches_both_passes_and_allocates_no_scores():
    function, prepare = BLOCKS["sdpa_with_a_padding_mask"]
    inputs = learned(prepare(*operands(43, 47, heads=(2, 1), batch=1)))
    with through_inductor() as modules:
        actual = gradients(compiled(function), *inputs)
    oracle = in_float64(lambda *own: gradients(function, *own), *inputs)
    assert_accurate(actual, gradients(function, *inputs), oracle, atol=1e-5, rtol=1e-4)
    assert "def attention_key_gradients(" in modules[-1]
    shapes = [shape for module in modules for shape, _ in allocations(module)]
    assert shapes
    assert not any("43, 47" in shape for shape in shapes)


def causal(q, k, v):
    return (q @ k.mT).masked_fill(torch.ones(16, 16).triu(1) > 0, -torch.inf).softmax(-1) @ v


def assigned_then_changed(q, k, v):
    out = torch.empty_like(q)
    out[:] = causal(q, k, v)
    out[:, 0] += q[:, 0]
    return out


def changed_in_part(q, k, v):
    out = causal(q, k, v)
    out[:, 0] += q[:, 0]
    return out


@pytest.mark.parametrize("function", [causal, assigned_then_changed, changed_in_part])
@pytest.mark.quick(2)
def test_the_result_may_be_overwritten_before_the_backward_pass(function):
    inputs = [torch.randn(1, 2, 16, 16, requires_grad=True) for _ in range(3)]
    with record_launches() as launched:
        actual = gradients(lambda *own: compiled(function)(*own).mul_(3), *inputs)
    assert launched
    expected = gradients(lambda *own: function(*own) * 3, *inputs)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["nvfp4", "latent"])
@pytest.mark.quick(1)
def test_no_decoded_copy_is_allocated(name):
    function, *inputs = attention_over(name) if name in FORMATS else (whole_latent, *latent_inputs(tokens=80))
    with through_inductor() as modules:
        assert_fuses(function, *inputs, patterns=["quantized_attention"], **TOLERANCE)
    assert allocations(modules[-1])
    assert "cpp_fused" not in modules[-1]


def test_an_offset_below_int32_is_left_to_the_ops_own_launcher():
    """Inductor would declare it an int32."""

    def attend(q, k, v, n):
        return (q @ k.mT / 4 + torch.arange(n, n + 40) % 7).softmax(-1) @ v

    fast, tensors = compiled(attend, dynamic=True), torch.randn(3, 1, 1, 40, 16).unbind()
    with interpret(), through_inductor() as modules:
        for n in (-20, -(2**31), -(2**31) - 20):
            torch.testing.assert_close(fast(*tensors, n), attend(*tensors, n))
    assert ["attention_tiled_0.run(" in module for module in modules] == [True, False]
