"""The op's results and gradients, against its definition in float64."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fusion_backend._torch import kernel_table
from fusion_backend.lowerings.recurrence.functions import recurrence
from fusion_backend.testing import record_launches
from tests.support.recurrence.layers import (
    KINDS,
    assert_accurate_layer,
    by_definition,
    inductors_modules,
    layer,
    results,
    with_kernels,
)
from tests.support.running import compiled

pytestmark = pytest.mark.usefixtures("as_if_large")
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_and_its_gradients(kind, device):
    with record_launches() as launched, torch.autograd.set_multithreading_enabled(False):
        assert_accurate_layer(*layer(kind, length=40, device=device))
    assert {"recurrence_scan", "recurrence_reverse_scan"} <= {launch.kernel.name for launch in launched}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.quick(3)
def test_other_dtypes(kind, dtype, device):
    assert_accurate_layer(*layer(kind, length=40, dtype=dtype, device=device))


@pytest.mark.parametrize("kind", ["gated_delta", "kda", "mamba", "gla"])
@pytest.mark.parametrize("sizes", [(64, 64), (128, 128), (128, 64), (96, 192), (256, 256), (16, 64), (24, 5)])
@pytest.mark.quick(2)
def test_head_sizes(kind, sizes, device):
    """Two heads: one head's gradient of the decay is mostly a single sum, which may cancel by chance."""
    assert_accurate_layer(*layer(kind, heads=(2, 1), sizes=sizes, state=False, device=device))


@pytest.mark.parametrize("length", [1, 4, 5, 63, 64, 65, 128])
@pytest.mark.quick(2)
def test_lengths_around_a_chunk(length, device):
    assert_accurate_layer(*layer("gated_delta", length, heads=(1, 1), sizes=(64, 64), device=device))


def test_neighbouring_heads_share_their_keys(device):
    assert_accurate_layer(*layer("gated_delta", length=9, heads=(4, 2), batch=2, device=device))


def test_one_float32_operand_gets_float32_products(device):
    tensors, options = layer("mamba", length=40, device=device)
    assert_accurate_layer(tensors | {"v": tensors["v"].float()}, options)


def test_a_single_step_is_computed_in_float32(device):
    tensors, options = layer("gated_delta", length=1, device=device)
    torch.testing.assert_close(with_kernels(tensors, options)[1], by_definition(tensors, options)[1])


@pytest.mark.parametrize("sizes", [{"length": 0}, {"batch": 0}])
def test_no_tokens(sizes, device):
    inputs = layer("gated_delta", **sizes, device=device)
    torch.testing.assert_close(with_kernels(*inputs), by_definition(*inputs))


def with_last_two_swapped(x):
    return x.mT.contiguous().mT


LAYOUTS = {
    "heads_first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "tokens_last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "transposed": with_last_two_swapped,
    "sliced": lambda x: F.pad(x, (8, 16))[..., 8:-16],
    "off_by_one": lambda x: F.pad(x, (1, 0))[..., 1:],
    "one_token_for_all": lambda x: x[:, :1].expand(x.shape),
    "one_sample_for_all": lambda x: x[:1].expand(x.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["gated_delta", "gla"])
@pytest.mark.quick(2)
def test_any_layout_gives_the_same_values(layout, kind, device):
    tensors, options = layer(kind, length=72, sizes=(64, 64), batch=2, device=device)
    tensors = {name: LAYOUTS[layout](tensor) for name, tensor in tensors.items()}
    dense = {name: tensor.contiguous() for name, tensor in tensors.items()}
    found, expected = (results(with_kernels, own, options) for own in (tensors, dense))
    for name, value in expected.items():
        assert (found[name] - value).float().norm() <= 0.002 * value.float().norm(), name


def test_the_gradients_have_gradients(device):
    tensors, options = layer("gated_delta", length=6, dtype=torch.float32, device=device)
    key = tensors["k"].requires_grad_()

    def second(function):
        [first] = torch.autograd.grad(function(tensors, options)[0].sum(), key, create_graph=True)
        return torch.autograd.grad(first.square().sum(), key)

    torch.testing.assert_close(second(with_kernels), second(by_definition))


def test_one_graph_serves_every_length(device):
    options = layer("gated_delta")[1]
    function = compiled(lambda tensors: recurrence(**tensors, **options), dynamic=True, fullgraph=True)
    with inductors_modules(device), torch.compiler.config.patch(recompile_limit=1):
        for length in (37, 3, 70):
            tensors, _ = layer("gated_delta", length, device=device)
            assert_accurate_layer(tensors, options, trains=False, function=lambda own, _: function(own))


def test_inductor_reads_a_kernel_once_for_all_layers(device):
    tensors, options = layer("gated_delta", length=1, dtype=torch.float32, device=device)
    others = {name: -tensor for name, tensor in tensors.items()}

    def two_layers(step):
        return step(tensors, options), step(others, options)

    function = compiled(lambda: two_layers(lambda own, options: recurrence(**own, **options)))
    with (
        inductors_modules(device),
        torch._inductor.config.patch(force_disable_caches=True),
        mock.patch.object(kernel_table, "generate_ttir", wraps=kernel_table.generate_ttir) as translate,
    ):
        torch.testing.assert_close(function(), two_layers(by_definition))
    assert translate.call_count == 1


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": torch.ones(1, 5, 1, 8)}, ValueError, r"q must have the shape \[1, 5, 1, 16\]"),
        ({"k": torch.ones(1, 5, 3, 16)}, ValueError, "the 3 heads of k must divide the 2 heads of v"),
        ({"v": torch.ones(1, 5, 2, 300)}, ValueError, "1 to 256 channels"),
        ({"v": torch.ones(5, 2, 16)}, ValueError, r"v must be \[batch, length, heads, channels\]"),
        ({"decay": torch.ones(1, 5, 2, 3)}, ValueError, "decay must have the shape"),
        (
            {"beta": torch.ones(1, 5, 2, dtype=torch.int32)},
            TypeError,
            "beta must be bfloat16, float16 or float32",
        ),
    ],
)
def test_a_wrong_argument_is_named(changes, error, message):
    tensors, options = layer("gated_delta", length=5)
    with pytest.raises(error, match=message):
        with_kernels(tensors | changes, options)
