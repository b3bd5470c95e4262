"""The experts' op, called directly, in each of its regimes."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from fusion_backend.codegen.device import GPUS, previewing, trying
from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import term as tm
from fusion_backend.lowerings.experts import tiles
from fusion_backend.testing import assert_fuses, record_launches, through_inductor
from tests.support.expert_layers import ExpertBlock, assert_right, function_of
from tests.support.running import compiled, gradients

FORMS = ["halves", "apart", "ungated", "gpt_oss"]
QUANTISED = ["int8", "int4", "float8", "mxfp4"]
TOKENS = [1, 7, 20, 40, 150]  # one for each regime


@pytest.mark.quick(6)
@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("weights", ["plain", "transposed"])
@pytest.mark.parametrize("form", FORMS)
def test_values(form, weights, tokens, device):
    block = ExpertBlock(3, 2, 72, 40, form, weights)
    assert_right(block, block.inputs(tokens, device))


@pytest.mark.quick(4)
@pytest.mark.parametrize("tokens", [1, 9, 150])
@pytest.mark.parametrize("form", ["halves", "gpt_oss"])
@pytest.mark.parametrize("weights", QUANTISED)
def test_quantised_weights(weights, form, tokens, device):
    block = ExpertBlock(3, 2, 96, 32, form, weights)
    assert_right(block, block.inputs(tokens, device))


@pytest.mark.quick(4)
@pytest.mark.parametrize(
    ("tokens", "dtype"), [(1, torch.bfloat16), (9, torch.float32), (30, torch.float16), (100, torch.bfloat16)]
)
@pytest.mark.parametrize(
    ("form", "weights"), [*zip(FORMS, ["plain", "transposed"] * 2, strict=True), ("gpt_oss", "mxfp4")]
)
def test_gradients(form, weights, tokens, dtype, device):
    block = ExpertBlock(
        3, 2, 64 if weights == "mxfp4" else 72, 32 if weights == "mxfp4" else 40, form, weights, dtype
    )
    assert_right(block, block.inputs(tokens, device, trains=True))


@pytest.mark.parametrize("form", ["halves", "gpt_oss"])
def test_the_plain_steps_compute_the_same(form):
    block = ExpertBlock(form=form)
    inputs = block.inputs(9, trains=True)
    inputs["ids"][::3, 0] = block.experts
    with previewing(GPUS[90]), record_launches() as launched:
        assert_right(block, inputs)
    assert not launched


@pytest.mark.quick(1)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("experts", [1, 2])
def test_features_that_take_several_tiles_and_a_last_tile_of_few_pairs(form, experts, device):
    block = ExpertBlock(experts, experts, 264, 264, form)
    assert_right(block, block.inputs(133, device, trains=True))


@pytest.mark.quick(1)
@pytest.mark.parametrize("form", ["halves", "gpt_oss"])
@pytest.mark.parametrize(
    "change",
    [{"width": 128, "widest_hole": 32, "resident": 0}, {"resident": 1, "short_height": 0}, {"across": True}],
)
def test_other_tiles_that_the_tuner_may_pick(form, change, device):
    block = ExpertBlock(2, 2, 200, 200, form)
    inputs = block.inputs(60, device)
    up, down = (tiles.weight_row(name, "many", 2, decodes=False) for name in ("up", "down"))
    with (
        trying(up, dataclasses.replace(up.stored, **change)),
        trying(down, dataclasses.replace(down.stored, **change)),
    ):
        assert_right(block, inputs)


@pytest.mark.parametrize(("tokens", "trains"), [(2, False), (20, False), (90, True)])
def test_empty_experts_dropped_pairs_and_an_expert_chosen_again_and_again(tokens, trains, device):
    block = ExpertBlock(experts=7, choices=3, form="gpt_oss")
    inputs = block.inputs(tokens, device, trains)
    inputs["ids"][:] = 4
    inputs["ids"][::3, 1], inputs["ids"][1::5, 0], inputs["ids"][1, 1:] = 7, -1, torch.tensor([2**32 + 1, 0])
    with torch.no_grad():
        inputs["up"][1], inputs["down_bias"][6] = torch.nan, torch.inf
    assert all(result.isfinite().all() for result in assert_right(block, inputs))


def test_no_pair_is_routed(device):
    block = ExpertBlock()
    inputs = block.inputs(5, device, trains=True)
    inputs["ids"][:] = block.experts
    assert not any(result.any() for result in gradients(function_of(block.op(inputs)), *inputs.values()))


def test_no_tokens(device):
    block = ExpertBlock()
    assert_right(block, block.inputs(0, device, trains=True))


def test_nan_in_one_token_reaches_only_its_own_experts(device):
    block = ExpertBlock(experts=4, choices=1)
    inputs = block.inputs(40, device, trains=True)
    with torch.no_grad():
        inputs["x"][(inputs["ids"][:, 0] == 2).nonzero()[0]] = torch.nan
    *_, of_up, of_down = assert_right(block, inputs)
    assert [[not own.isfinite().all() for own in grad] for grad in (of_up, of_down)] == [[0, 0, 1, 0]] * 2


@pytest.mark.quick(2)
@pytest.mark.parametrize("trained", ["x", "routing", "up", "up_bias", "down", "down_bias"])
def test_one_input_alone_is_trained(trained, device):
    block = ExpertBlock(form="gpt_oss")
    inputs = block.inputs(9, device)
    inputs[trained].requires_grad_()
    assert_right(block, inputs, trains=trained != "up")  # An op that saved nothing runs again.


def test_a_row_for_each_pair_and_strided_inputs(device):
    block = ExpertBlock()
    inputs = block.inputs(9, device, trains=True)
    wide = torch.randn(9, 2, 2 * block.width + 1, dtype=block.dtype, device=device)
    inputs["x"] = wide[..., 1::2].requires_grad_()
    inputs["ids"] = inputs["ids"].int().T.contiguous().T
    inputs["up"] = torch.cat([inputs["up"].detach()] * 2, 2)[..., 3:67].requires_grad_()
    assert_right(block, inputs)


@pytest.mark.parametrize("weights", ["plain", "transposed"])
def test_a_weights_gradient_has_the_weights_layout(weights, device):
    block = ExpertBlock(weights=weights)
    inputs = block.inputs(3, device, trains=True)
    *_, of_up, of_down = gradients(function_of(block.op(inputs)), *inputs.values())
    assert (of_up.stride(), of_down.stride()) == (inputs["up"].stride(), inputs["down"].stride())


def test_small_float16_activations_keep_their_gradient(device):
    block = ExpertBlock(dtype=torch.float16)
    inputs = block.inputs(9, device, trains=True)
    with torch.no_grad():
        inputs["x"] *= 0.03
        inputs["routing"] *= 1e-4
    grad = torch.full_like(inputs["x"], 3e4)
    [found], [expected] = (
        torch.autograd.grad(out, inputs["down"], grad)
        for out in (block.op(inputs)(*inputs.values())[0], block.plain(inputs))
    )
    assert (found - expected).float().norm() < 0.01 * expected.float().norm()


@pytest.mark.quick(1)
@pytest.mark.parametrize("weights", ["plain", "mxfp4"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_token_has_the_same_bits_at_every_count_and_in_training(weights, dtype, device):
    block = ExpertBlock(form="gpt_oss", weights=weights, dtype=dtype)
    inputs = block.inputs(TOKENS[-1], device)
    whole = block.op(inputs, invariant=True, trains=True)(*inputs.values())[0]
    op = block.op(inputs, symbolic=True, invariant=True)
    for tokens in TOKENS:
        last = [tensor[-tokens:] if at < 3 else tensor for at, tensor in enumerate(inputs.values())]
        assert torch.equal(op(*last)[0], whole[-tokens:])


@pytest.mark.parametrize(("tokens", "sorts"), [(32, False), (33, True)])
def test_few_tokens_are_not_sorted(tokens, sorts):
    block = ExpertBlock()
    inputs = block.inputs(tokens)
    with record_launches(run=False) as launched:
        block.op(inputs, symbolic=True)(*inputs.values())
    names = [launch.kernel.name.removeprefix("experts_") for launch in launched]
    assert names == ["count", "sort"] * sorts + ["up", "down", "sum"]


def test_the_sort_keeps_the_order_when_a_program_takes_several_blocks(monkeypatch):
    monkeypatch.setattr(tiles, "SORTING_PROGRAMS", 2)
    block = ExpertBlock(experts=40, choices=3, width=16, inner=16)
    inputs = block.inputs(190)
    with record_launches() as launched:
        assert_right(block, inputs)
    [order, *_] = (own for own in launched[1].arguments if own.shape == (570,))
    assert torch.equal(order.long(), inputs["ids"].flatten().argsort(stable=True))


@pytest.mark.parametrize("tokens", [3, 40])
def test_a_checked_id_past_the_last_expert_asserts(tokens):
    block = ExpertBlock()
    inputs = block.inputs(tokens)
    op = block.op(inputs)
    checked = tm.index(tm.Lookup(op.layer.chosen, block.experts))
    op = dataclasses.replace(op, layer=dataclasses.replace(op.layer, chosen=checked))
    with record_launches() as launched:
        assert_right(block, inputs, function_of(op))
    assert [launch.kernel.name for launch in launched if launch.kernel.asserts] == ["experts_sum"]
    inputs["ids"][-1, -1] = block.experts
    with pytest.raises(Exception, match="index out of bounds"):
        op(*inputs.values())


@pytest.mark.slow
@pytest.mark.parametrize("trains", [False, True])
def test_one_module_of_inductors_serves_every_token_count(trains):
    block = ExpertBlock(form="gpt_oss")
    op = block.op(block.inputs(2, trains=trains), symbolic=True)
    call, key = torch.ops.fusion.experts, op.key
    fast = compiled(lambda *tensors: call(list(tensors), [], key)[0], fullgraph=True)
    with through_inductor() as modules:
        for tokens in (7, 2, 20, 40, 150):
            inputs = block.inputs(tokens, trains=trains)
            for name in "x", "ids", "routing":
                torch._dynamo.mark_dynamic(inputs[name], 0)
            assert_right(block, inputs, fast)
    assert len(modules) <= 2 * (1 + trains)


@pytest.mark.quick(1)
@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("weights", QUANTISED)
def test_a_quantised_width_that_long_steps_do_not_divide(weights, tokens, device):
    block = ExpertBlock(2, 1, 864, 32, weights=weights)
    assert_right(block, block.inputs(tokens, device))


@pytest.mark.quick(2)
@pytest.mark.parametrize(
    ("grad", "routing", "x", "down"),
    [(76, -113, 0, 113), (-113, 76, 0, -76), (76, -76, -38, 0), (-76, 76, 38, -76)],
)
def test_gradients_that_only_the_routing_weights_bring_into_range(grad, routing, x, down, device):
    """The arguments are exponents."""
    block = ExpertBlock()
    inputs = block.inputs(5, device, trains=True)
    with torch.no_grad():
        for name, exponent in ("routing", routing), ("x", x), ("down", down):
            inputs[name] *= 2.0**exponent
    seed, leaves = torch.rand_like(inputs["x"]) * 2.0**grad, [inputs[name] for name in ("x", "up", "down")]
    results = block.op(inputs)(*inputs.values())[0], block.plain(inputs)
    for found, expected in zip(*(torch.autograd.grad(out, leaves, seed) for out in results), strict=True):
        assert (found.double() - expected.double()).norm() < 0.03 * expected.double().norm()


@pytest.mark.quick(1)
@pytest.mark.parametrize("weights", ["plain", "transposed"])
def test_a_weights_last_tile_repeats_some_of_the_one_before(weights, device):
    block = ExpertBlock(2, 1, 144, 80, weights=weights)
    assert_right(block, block.inputs(40, device, trains=True))


def test_learned_scales_of_the_experts_and_of_the_features(device):
    block = ExpertBlock(dtype=torch.float32)
    inputs = block.inputs(9, device, trains=True)
    op, scales = block.op(inputs), (torch.rand(n, device=device) + 0.5 for n in (block.experts, block.inner))
    layer, [of_expert, of_feature] = op.layer, [scale.requires_grad_() for scale in scales]
    buffers = (
        Buffer("expert_ptr", of_expert.shape, block.dtype),
        Buffer("feature_ptr", of_feature.shape, block.dtype),
    )
    hidden, result = layer.hidden * buffers[1][layer.down.summed], layer.result / buffers[0][layer.expert]
    scaled = dataclasses.replace(layer, hidden=hidden, result=result)
    op = dataclasses.replace(op, buffers=(*op.buffers, *buffers), layer=scaled)

    def plain(*tensors):
        given = dict(zip(inputs, tensors, strict=False))
        return block.plain(given | {"down": given["down"] * tensors[-1] / tensors[-2][:, None, None]})

    tensors = *inputs.values(), of_expert, of_feature
    torch.testing.assert_close(
        gradients(function_of(op), *tensors), gradients(plain, *tensors), atol=1e-4, rtol=1e-4
    )


def nibbles(words, dim, count):
    return torch.stack([words >> 4 * at & 15 for at in range(count)], dim + 1).flatten(dim, dim + 1)


# From the stored tensor, whose shape is given for a weight of [depth, columns], to the weight.
COLUMN_MAJOR = {
    "bytes": (lambda k, n: (k, n), torch.int8, lambda codes: codes / 16),
    "packed_across": (lambda k, n: (k, n // 2), torch.uint8, lambda codes: nibbles(codes, 2, 2) - 7.5),
    "packed_down": (lambda k, n: (k // 8, n), torch.int32, lambda codes: nibbles(codes, 1, 8) - 7.5),
}


@pytest.mark.quick(1)
@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("name", COLUMN_MAJOR)
def test_codes_that_lie_along_the_columns(name, tokens, calls):
    shape, dtype, decode = COLUMN_MAJOR[name]

    def mix(x, up, down, weights, ids):
        up, down = ((decode(codes) / 64).bfloat16()[ids] for codes in (up, down))
        gate, value = torch.einsum("tk,tjki->tji", x, up).chunk(2, -1)
        return (torch.einsum("tji,tjin->tjn", F.silu(gate) * value, down) * weights[..., None]).sum(1)

    limits = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    stored = [torch.randint(*limits, (3, *shape(*own)), dtype=dtype) for own in ((320, 64), (32, 320))]
    x, weights = torch.randn(tokens, 320).bfloat16(), torch.rand(tokens, 2).bfloat16()
    with record_launches() as launched:
        assert_fuses(mix, x, *stored, weights, torch.randint(3, (tokens, 2)), patterns=["experts"])
    assert any(getattr(argument, "dtype", None) == dtype for argument in launched[0].arguments)
