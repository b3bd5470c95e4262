"""Each group of a decoder layer is one launch, in any spelling."""

import pytest
import torch
import torch.nn.functional as F

import fusion_backend
from fusion_backend.testing import assert_fuses, record_launches, through_inductor
from tests.support import formats, projections
from tests.support.projections import MLPS, ONE, attention_inputs, gated, mlp_inputs, queries_keys_values, rms
from tests.support.running import compiled

LEFT_OVER = {"linear", "matmul", "mean", "rms_norm", "layer_norm", "cat", "stack", "index_copy_", "setitem"}


@pytest.mark.parametrize("block", MLPS)
@pytest.mark.parametrize(
    ("tokens", "dtype"), [((), torch.float32), ((2, 3), torch.bfloat16), ((37,), torch.half)]
)
@pytest.mark.quick(4)
def test_a_group_is_one_launch_that_reads_its_weight_in_place(block, tokens, dtype, device, calls):
    given = mlp_inputs(*tokens, dtype=dtype, device=device)
    with record_launches() as launched:
        assert not assert_fuses(block, *given, patterns=ONE, atol=1e-5).misses
    assert len(launched) == 1
    assert LEFT_OVER.isdisjoint(calls)
    formats.assert_reads_in_place(launched, (given[2],))


@pytest.mark.parametrize(
    "spelling",
    [
        {},
        {"rotate": projections.by_pairs, "write": projections.by_assignment},
        {"rotate": projections.in_part, "is_one_weight": True},
        {"rotate": projections.after_a_norm},
    ],
)
@pytest.mark.parametrize("tokens", [(1, 1), (2, 3)])
@pytest.mark.quick(2)
def test_queries_keys_and_values_with_their_rotary_and_their_cache(spelling, tokens, device, calls):
    given = attention_inputs(*tokens, device=device)
    assert len(assert_fuses(queries_keys_values(**spelling), *given, patterns=ONE, atol=1e-5).kernels) == 1
    assert LEFT_OVER.isdisjoint(calls)


def test_inductor_neither_copies_the_cache_nor_reads_it_early():
    def step(*given):
        return queries_keys_values()(*given), given[-3].sum(2)

    with through_inductor() as modules:
        assert_fuses(step, *attention_inputs(2, dtype=torch.bfloat16), patterns=ONE)
    [call] = [module.partition("def call(")[2].partition("\ndef ")[0] for module in modules]
    assert "projection_0.run(" in call
    assert "empty_strided_cpu((2, 2, 8, 24)" not in call


@pytest.mark.parametrize("name", formats.FORMATS)
@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.quick(2)
def test_quantised_weights_are_decoded_in_the_kernel(name, tokens, device, calls):
    linear, x, first = formats.linear_over(name, rows=tokens, width=512, device=device)
    second = formats.linear_over(name, width=512, device=device)[2]

    def mlp(x, first, second):
        x = rms(x, 2)
        return linear(x, first).sigmoid() * linear(x, second)

    with record_launches() as launched:
        assert_fuses(mlp, x, first, second, patterns=ONE)
    formats.assert_reads_in_place(launched, first, second)


def test_a_lone_quantised_product_is_einsums(device, left):
    linear, *given = formats.linear_over("two_in_a_byte", device=device)
    assert_fuses(lambda x, weight: x[:, :32] + linear(x, weight), *given, patterns=["einsum"])


def test_a_float32_adapter_beside_a_quantised_weight(device, calls):
    linear, x, weight = formats.linear_over("two_in_a_byte", rows=1, device=device)
    down, up = torch.randn(4, 128, device=device) / 8, torch.randn(32, 4, device=device)

    def adapted(x, weight, down, up):
        x = rms(x, 2)
        return (linear(x, weight) + F.linear(F.linear(x.float(), down), up) * 0.5).to(x.dtype)

    assert len(assert_fuses(adapted, x, weight, down, up, patterns=ONE).kernels) == 1
    assert LEFT_OVER.isdisjoint(calls)


@pytest.mark.parametrize(
    ("block", "tokens", "options"),
    [
        (lambda x, gain, first, second: F.linear(x, first, second[:, 0]).relu(), (1,), {}),
        (gated, (65,), {}),
        (gated, (1,), {"fusion.batch_invariant": True}),
    ],
    ids=["a plain product", "many rows", "batch invariance"],
)
def test_what_it_leaves_gets_neither_a_match_nor_a_miss(block, tokens, options, device, left):
    options = options | {"fusion.interpret": True}
    report = fusion_backend.explain(block, options=options)(*mlp_inputs(*tokens, device=device))
    assert "projection" not in {found.pattern for found in (*report.matches, *report.misses)}


def test_one_graph_serves_every_small_batch(device, left):
    block = queries_keys_values()
    fused = compiled(block, dynamic=True)
    with fusion_backend.listening.collecting() as report:
        for batch in (3, 17):
            ours = attention_inputs(batch, device=device)
            theirs = [tensor.clone() for tensor in ours]
            torch.testing.assert_close((fused(*ours), ours), (block(*theirs), theirs), atol=1e-4, rtol=1e-4)
    assert [match.pattern for match in report.matches] == ONE


def test_a_prompts_symbolic_length_needs_no_second_graph(device, left):
    fused = compiled(gated, dynamic=True)
    fused(*mlp_inputs(1, 5, device=device))
    with torch.compiler.set_stance("fail_on_recompile"):
        given = mlp_inputs(1, 90, device=device)
        torch.testing.assert_close(fused(*given), gated(*given), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("tokens", "kernels"),
    [(1, ["projection", "projection_finish"]), (2, ["projection_norm", "projection", "projection_finish"])],
)
@pytest.mark.quick(1)
def test_large_heads_and_a_wide_norm_of_several_tokens_take_launches_of_their_own(
    tokens, kernels, device, calls
):
    def block(x, *others):
        hidden = x + x.flip(-1).sin()
        return hidden, queries_keys_values(projections.after_a_norm)(hidden, *others)

    given = attention_inputs(tokens, width=1536, heads=(2, 1), size=32, device=device)
    assert [kernel.name for kernel in assert_fuses(block, *given, patterns=ONE, atol=1e-5).kernels] == kernels
    assert LEFT_OVER.isdisjoint(calls)
