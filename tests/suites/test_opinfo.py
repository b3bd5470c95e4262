"""PyTorch's own sample inputs, for each op that we read or take over. `-m slow` runs all the samples."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from fusion_backend import explain, ops
from fusion_backend._torch import aten_calls, eager, fake_tensors, fx_nodes, inductor
from fusion_backend._torch.modes import Modes
from fusion_backend.codegen.op import CUSTOM_OPS
from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.evaluate import on_tensors
from fusion_backend.lowerings.invariant.substitutes import SUBSTITUTES
from fusion_backend.matching import prefilter
from fusion_backend.matching.lifting.array import RULES, Array
from fusion_backend.matching.lifting.lift import lift
from fusion_backend.testing import assert_accurate, in_float64, interpret, record_launches
from tests.support.running import INTERPRET

TOLERANCE = {"rtol": 1e-5, "atol": 1e-5}
FUNCTIONAL = {
    "linear", "layer_norm", "rms_norm", "scaled_dot_product_attention", "silu", "relu", "leaky_relu", "gelu",
    "softplus",
}  # fmt: skip
RENAMED = {"linalg_vector_norm": "linalg.vector_norm", "log_sigmoid": "nn.functional.logsigmoid"}
RENAMED |= dict.fromkeys(prefilter.LOSSES, "nn.functional.nll_loss")
# ATen's inner ops, and those whose rule takes none of the samples: it needs an integer tensor and a number.
NO_SAMPLES = {
    "_softmax", "_log_softmax", "_to_copy", "_unsafe_view", "lift_fresh", "alias", "detach", "type_as", "index",
    "floor_divide", "remainder", "alias_scatter", "__lshift_", "__rshift_", "__ilshift_", "__irshift_", "copy",
    "_grouped_mm",
    "empty", "empty_like", "new_empty",  # Any value is right.
}  # fmt: skip


def einsum(tensors, equation):
    return torch.einsum(equation, tensors)


def samples_of(op_infos, name, most):
    """At most `most` calls, evenly spread: each an op with its arguments and keywords."""
    found = []
    for info in op_infos[RENAMED.get(name, f"nn.functional.{name}" if name in FUNCTIONAL else name)]:
        op = getattr(F, name) if name in FUNCTIONAL else einsum if name == "einsum" else info.op
        tried = [torch.float32] if torch.float32 in info.supported_dtypes("cpu") else [torch.bool, torch.int8]
        dtypes = [dtype for dtype in tried if dtype in info.supported_dtypes("cpu")]
        for sample in (sample for dtype in dtypes for sample in info.sample_inputs("cpu", dtype)):
            if not sample.kwargs.get("dropout_p"):
                found.append((op, (sample.input, *sample.args), sample.kwargs))
    return found[:: -(-len(found) // most)] if most else found


def quick_and_slow(most):
    return pytest.mark.parametrize("most", [most, pytest.param(None, marks=pytest.mark.slow)])


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def all_at_once(samples, prepare=lambda tensor: tensor):
    """One function that makes every call, and the tensors that it takes. It `prepare`s each of them first."""
    graph, tensors = fx.Graph(), tensors_in([given for _, *given in samples])
    inputs = iter([graph.placeholder(f"tensor{at}") for at in range(len(tensors))])
    results = []
    for op, *given in samples:
        args, kwargs = tree_map_only(
            torch.Tensor, lambda _: graph.call_function(prepare, (next(inputs),)), given
        )
        results.append(graph.call_function(op, tuple(args), kwargs))
    graph.output(results)
    return fx.GraphModule({}, graph).forward, tensors


def assert_equals_eager(actual, function, tensors):
    assert_accurate(actual, function(*tensors), in_float64(function, *tensors), **TOLERANCE)


@pytest.fixture
def remaining(monkeypatch):
    """The ATen ops on floats that are left for Inductor, which is skipped."""
    names = set()

    def note(module, _):
        for node in module.graph.nodes:
            operands = [arg.meta.get("val") for arg in node.all_input_nodes]
            if (
                all(t.is_floating_point() and t.numel() for t in tensors_in(operands))
                and node.target not in CUSTOM_OPS.values()
            ):
                names.add(fx_nodes.target_name(node))
        return make_boxed_func(module.forward)

    monkeypatch.setattr(
        inductor, "compile_graph", lambda gm, inputs, *_, **__: aot_autograd(fw_compiler=note)(gm, inputs)
    )
    return names


def by_the_rules(op, args, kwargs):
    """Each result of a call, computed from its form in index notation; None for one that has none."""
    tensors = [
        *tensors_in((args, kwargs)),
        torch.empty(()),
    ]  # The last gives a call without tensors its device.
    buffers = [Buffer(f"input{at}", tuple(t.shape), t.dtype) for at, t in enumerate(tensors)]
    fakes = fake_tensors.as_fakes(
        lambda: tree_map_only(torch.Tensor, torch.clone, (args, kwargs, tensors[-1]))
    )
    known = {
        id(fake): Array(buffer.shape, buffer.dtype, functools.partial(tm.read, buffer))
        for fake, buffer in zip(tensors_in(fakes), buffers, strict=True)
    }
    try:
        recording = aten_calls.record(lambda: op(*fakes[0], **fakes[1]), fakes, Modes.current(), RULES)
    except RuntimeError:  # It needs real data. The matcher leaves such a node alone too.
        return
    for array in lift(recording, known, eager.as_expr):
        if array is None:
            yield None
            continue
        term = array(axes := ix.axes_for(array.shape))
        if any(part.op == "sum" for part in tm.walk([term])):
            assert {call.name for call in recording.calls} & prefilter.SUMS
        yield on_tensors(buffers, tensors)(term, axes).to(array.dtype)


@quick_and_slow(6)
@pytest.mark.parametrize("name", sorted(RULES.keys() - NO_SAMPLES))
def test_a_rule_computes_what_its_op_does(name, most, op_infos):
    pairs = [
        (actual, expected)
        for op, args, kwargs in samples_of(op_infos, name, most)
        for actual, expected in zip(
            by_the_rules(op, args, kwargs), tree_leaves(op(*args, **kwargs)), strict=False
        )
        if actual is not None
    ]
    assert pairs
    torch.testing.assert_close(*zip(*pairs, strict=True), equal_nan=True, rtol=1e-4, atol=1e-4)


@quick_and_slow(5)
@pytest.mark.parametrize("name", sorted(SUBSTITUTES.keys() - NO_SAMPLES))
def test_batch_invariance_takes_every_sample(name, most, op_infos, remaining):
    samples = [
        sample for sample in samples_of(op_infos, name, most) if sample[2].get("dtype") != torch.float64
    ]
    function, tensors = all_at_once(samples)
    with record_launches() as launched:
        report = explain(function, options=INTERPRET | {"fusion.batch_invariant": True}, fullgraph=True)(
            *tensors
        )
    assert not report.misses, report
    assert_equals_eager(report.output, function, tensors)
    if name not in ("sort", "topk"):  # These become a stable sort, which is PyTorch's.
        assert launched
        assert not remaining & {*SUBSTITUTES, "native_layer_norm"}


PRODUCTS = ["einsum", "tensordot", "matmul", "mm", "bmm", "mv", "dot", "linear", "baddbmm", "addbmm"]


def widened(tensor):
    return tensor.float()


def multiplies_and_sums(op, args, kwargs):
    """Whether PyTorch does more than one multiplication for some element of the result."""
    with FlopCounterMode(display=False, custom_mapping=VECTOR_PRODUCTS) as counter:
        result = op(*args, **kwargs)
    return counter.get_total_flops() > 2 * result.numel()


VECTOR_PRODUCTS = {
    torch.ops.aten.dot: lambda a, b, **_: 2 * a.numel(),
    torch.ops.aten.mv: lambda a, b, **_: 2 * a.numel(),
    torch.ops.aten.addbmm: lambda c, a, b, **_: 2 * a.numel() * b[-1],
}


@quick_and_slow(6)
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_of_narrow_tensors_are_contractions(name, most, op_infos, remaining):
    """Operands that are stored in bfloat16 and widened make even a plain product worth taking."""

    def must_match(sample):
        has_bias = name == "linear" and len(sample[1]) == 3  # cuBLAS adds that itself.
        return multiplies_and_sums(*sample) and not has_bias

    def matches_in(samples):
        function, tensors = all_at_once(samples, widened)
        tensors = [tensor.bfloat16() for tensor in tensors]
        with record_launches() as launched:
            report = explain(function, options=INTERPRET, fullgraph=True)(*tensors)
        assert_equals_eager(report.output, function, tensors)
        assert len(launched) >= len(report.matches)
        return [match.pattern for match in report.matches]

    samples = samples_of(op_infos, name, most)
    taken = list(filter(must_match, samples))
    assert matches_in(taken) == ["einsum"] * len(taken) != []
    if others := [sample for sample in samples if not must_match(sample)]:
        assert set(matches_in(others)) <= {"einsum"}


FUNCTIONS = {
    "einsum": lambda tensors, equation: ops.einsum(equation, *tensors),
    "mm": ops.matmul_persistent,
    "log_softmax": ops.log_softmax,
    "mean": lambda x, dim=None, keepdim=False: ops.mean_dim(x, dim, keepdim),
}


@quick_and_slow(8)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_our_functions_agree_with_pytorchs(name, most, op_infos):
    with interpret(), record_launches() as launched:
        for op, args, kwargs in samples_of(op_infos, name, most):
            if "dtype" not in kwargs and (name != "einsum" or len(args[0]) == 2):
                assert_equals_eager(FUNCTIONS[name](*args, **kwargs), functools.partial(op, **kwargs), args)
    assert launched
