"""Weights that are tensor subclasses, as torchao makes them."""

import pytest
import torch
from torchao import quantization
from torchao.prototype.mx_formats import NVFP4WeightOnlyConfig

from fusion_backend import explain
from tests.support.hf import IDS, model_of
from tests.support.running import INTERPRET, compiled

GROUPS = quantization.PerGroup(32)
FORMATS = {
    "int8": quantization.Int8WeightOnlyConfig(),
    "int8 in groups": quantization.Int8WeightOnlyConfig(granularity=GROUPS),
    "int4": quantization.IntxWeightOnlyConfig(torch.int4, GROUPS),
    "float8": quantization.Float8WeightOnlyConfig(),
    "NVFP4": NVFP4WeightOnlyConfig(),
}


def layer(config, device="cpu"):
    """`quantize_` would also change Inductor's global settings."""
    config.set_inductor_config = False
    linear = torch.nn.Linear(128, 128, dtype=torch.bfloat16, device=device).requires_grad_(False)
    quantization.quantize_(linear, config)
    return linear


def rows(*shape, device="cpu"):
    return torch.randn(*shape, 128, dtype=torch.bfloat16, device=device)


def assert_as_near_as_eager(actual, linear, x):
    exact = x.double() @ linear.weight.dequantize().double().T + linear.bias.double()
    assert (actual - exact).abs().max() <= 2 * (linear(x) - exact).abs().max()


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.quick(2)
def test_a_weight_that_decodes_in_plain_pytorch_fuses(name, device, calls):
    linear, x = layer(FORMATS[name], device), rows(2, 3, device=device)
    report = explain(lambda x: linear(x), options=INTERPRET)(x)
    assert [match.pattern for match in report.matches] == ["einsum"], report
    assert not report.breaks
    assert not {"mul", "__or__", "index_put_"} & {name.partition(".")[0] for name in calls}
    assert_as_near_as_eager(report.output, linear, x)


@pytest.mark.slow
@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_one_graph_serves_any_rows_and_any_layer(context):
    fast = compiled(lambda linear, x: linear(x), dynamic=True)
    first, second, x = layer(FORMATS["int8"]), layer(FORMATS["int8"]), rows(5)
    with context():
        fast(first, rows(3))
        with torch.compiler.set_stance("fail_on_recompile"):
            actual = fast(second, x.clone())
    assert_as_near_as_eager(actual, second, x)


def overwriting(linear, x, other):
    before = linear(x)
    linear.weight.copy_(other.weight)
    return before + linear(x)


CLOSED = {
    "a kernel of its own": lambda: (layer(quantization.Int8DynamicActivationInt8WeightConfig()), rows(32)),
    "a gradient of its own": lambda: (layer(FORMATS["int8"]), rows(2).requires_grad_()),
    "changes the subclass": lambda: (layer(FORMATS["int8"]), rows(2), layer(FORMATS["int8"])),
}


@pytest.mark.parametrize("cause", CLOSED)
def test_the_report_says_why_a_subclass_is_left(cause, without_inductor):
    given = CLOSED[cause]()
    function = overwriting if len(given) == 3 else lambda linear, x: linear(x)
    report = explain(function, options=INTERPRET)(*given)
    assert not report.matches
    assert "`linear` of a Int8Tensor" in report.breaks[0].reason
    assert cause in report.breaks[0].reason


@torch.library.custom_op("subclass_tests::gemv", mutates_args=())
def gemv(x: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    return x @ codes.to(x.dtype)


gemv.register_fake(lambda x, codes: x @ codes.to(x.dtype))


def test_the_report_names_a_librarys_kernel_on_plain_codes(without_inductor):
    report = explain(lambda x, codes: gemv(x, codes))(rows(2), torch.ones(128, 4, dtype=torch.uint8))
    [found] = report.breaks
    assert "`subclass_tests::gemv`, a kernel of its own" in found.reason


def test_a_quantised_models_layers_are_projections_and_no_indexers(without_inductor):
    """Each of its norms is a short sum after a product."""
    model = model_of("llama", num_hidden_layers=1, hidden_size=64, intermediate_size=64)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig(set_inductor_config=False))
    report = explain(model, options=INTERPRET)(IDS, use_cache=False)
    torch.testing.assert_close(report.output.logits, model(IDS).logits, atol=1e-5, rtol=1e-4)
    assert [match.pattern for match in report.matches].count("projection") == 5
    assert "indexer" not in {miss.pattern for miss in report.misses}
