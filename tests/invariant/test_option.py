"""`fusion.batch_invariant` reroutes whatever reduces, and names what it cannot."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fusion_backend
from fusion_backend import ops
from fusion_backend.codegen.op import plan_observer
from fusion_backend.testing import assert_batch_invariant, assert_fuses, interpret, record_launches
from tests.support.invariant.models import INVARIANT
from tests.support.running import INTERPRET, assert_gradients

pytestmark = pytest.mark.usefixtures("left")

# Of x[3, 5, 24] and w[10, 24].
PRODUCTS = {
    "linear": lambda x, w: F.linear(x, w, w[:, 0]),
    "linear_by_keyword": lambda x, w: F.linear(input=x.transpose(0, 1), weight=w),
    "matmul": lambda x, w: x @ w.T,
    "vectors": lambda x, w: (x @ w[0], w[0] @ x.mT, w[0] @ w[1], w.mv(x[0, 0])),
    "bmm": lambda x, w: torch.bmm(x, x.mT),
    "addmm": lambda x, w: torch.addmm(w[:, 0], x[0], w.T, alpha=0.5, beta=-2),
    "addmm_in_place": lambda x, w: (x[0, :, :10] * 2).addmm_(x[0], w.T),
    "baddbmm": lambda x, w: torch.baddbmm(x[..., :5], x, x.mT, alpha=3),
    "einsum": lambda x, w: torch.einsum("bsk,nk->nbs", x, w),
    "einsum_of_three": lambda x, w: torch.einsum("bsk,nk,nj->bsj", x, w, w),
    "tensordot": lambda x, w: torch.tensordot(x, w, ([2], [1])),
}
REDUCTIONS = {
    "sum": lambda x, w: (x.sum(-1), x.sum((0, 2), keepdim=True), x.sum(), x.nansum(1)),
    "mean": lambda x, w: (x.mean(), x.mean(-2), torch.mean(x, dim=[1, 2]), x.half().mean(1, dtype=x.dtype)),
    "var": lambda x, w: (x.var(-1), x.var(1, False), x.var(), x.std(1, correction=2), *torch.var_mean(x, 2)),
    "norms": lambda x, w: [x.norm(p, dim=-1) for p in (1, 2, 3, math.inf)],
    "normalize": lambda x, w: F.normalize(x, dim=-1),
    "softmaxes": lambda x, w: (x.softmax(-1), F.softmax(x.mT, 1), F.log_softmax(x, 0), F.softmin(x, 2)),
    "logsumexp": lambda x, w: (x.logsumexp(-1), x.logsumexp((0, 1), True)),
    "layer_norm": lambda x, w: (F.layer_norm(x, (24,), w[0], w[1], 0.1), F.layer_norm(x, (5, 24))),
    "rms_norm": lambda x, w: (F.rms_norm(x, (24,), w[0], 0.1), F.rms_norm(x, (5, 24), eps=1e-6)),
    "cross_entropy": lambda x, w: F.cross_entropy(x[0], w[:5].argmax(1), reduction="none"),
    "checkpointed": lambda x, w: checkpoint(lambda x: x.softmax(-1), x, use_reentrant=False),
}
OPTIONS = INVARIANT | {"fusion.disable": ["einsum"]}


def inputs(device, dtype=torch.float32, grad=False):
    return [torch.randn(s, device=device, dtype=dtype, requires_grad=grad) for s in [(3, 5, 24), (10, 24)]]


def compiled(function, **kwargs):
    return torch.compile(function, backend=fusion_backend.backend, options=INVARIANT | INTERPRET, **kwargs)


def explained(function, *args):
    return fusion_backend.explain(function, options=INVARIANT | INTERPRET)(*args)


def names(report):
    return {kernel.name for kernel in report.kernels}


@pytest.mark.parametrize("name", PRODUCTS | REDUCTIONS)
def test_rerouted_with_eager_values_and_gradients(name, device):
    function = (PRODUCTS | REDUCTIONS)[name]
    plain = (lambda x, w: x.softmax(-1)) if name == "checkpointed" else None
    report = assert_gradients(function, *inputs(device, grad=True), patterns=[], plain=plain, options=OPTIONS)
    assert not report.misses
    assert names(report) & ({"einsum_tiled"} if name in PRODUCTS else {"row_sum", "softmax", "log_softmax"})


@pytest.mark.parametrize("name", ["linear", "einsum", "softmaxes", "layer_norm", "rms_norm", "logsumexp"])
@pytest.mark.quick(3)
def test_bfloat16_with_eager_strides_and_symbolic_sizes(name, device):
    function, args = (PRODUCTS | REDUCTIONS)[name], inputs(device, torch.bfloat16)
    with record_launches() as launched:
        report = assert_fuses(function, *args, patterns=[], options=OPTIONS, dynamic=True)
    assert report.kernels
    assert launched or device == "cuda"


def test_rms_norm_has_eager_default_epsilon(device):
    x = inputs(device, torch.bfloat16)[0] * 1e-3
    torch.testing.assert_close(compiled(lambda x: F.rms_norm(x, (24,)))(x), F.rms_norm(x, (24,)))


def test_a_bias_times_zero_spreads_no_nan_and_float32_stays_exact(device):
    x, bias = torch.eye(32, device=device), torch.full((32,), math.nan, device=device)
    assert torch.equal(compiled(lambda x: torch.addmm(bias, x, x * 2049, beta=0))(x), x * 2049)


def test_autocast_gives_eager_dtypes(device):
    def block(x, w):
        with torch.autocast(device, torch.bfloat16):
            y = F.linear(F.layer_norm(x, (24,)), w, w[:, 0])
            return y, y.softmax(-1), y.sum(-1), torch.einsum("bsk,nk->bsn", x, w)

    assert not assert_fuses(block, *inputs(device), patterns=[], options=OPTIONS, atol=0.05).misses


def test_a_result_may_be_written_to_out_and_viewed(device):
    def block(x, w, out):
        torch.mm(x[0], w.T, out=out)
        return x.transpose(0, 1).softmax(-1).view(-1), out

    report = assert_fuses(
        block, *inputs(device), torch.zeros(5, 10, device=device), patterns=[], options=OPTIONS
    )
    assert names(report) == {"einsum_tiled", "softmax"}


def test_no_grad_and_a_custom_gradient_are_kept(device):
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.softmax(-1)

        @staticmethod
        def backward(ctx, grad):
            return grad * 2

    def block(x, w):
        with torch.no_grad():
            scale = x.mean(-1, keepdim=True)
        return Doubled.apply(x) * scale

    report = assert_gradients(block, *inputs(device, grad=True), patterns=[], options=OPTIONS)
    assert names(report) == {"row_sum", "softmax"}


def test_empty_batches_and_integers_need_no_kernel(device):
    def block(x, w):
        return (
            F.linear(x[:0], w).softmax(-1),
            torch.addmm(w[:5, :10], x[0, :, :0], w[:0, :10]),
            (x > 0).sum(-1),
            (x > 0).long().cumsum(-1),
            x.amax(-1),
            x.argmax(-1),
        )

    report = assert_fuses(block, *inputs(device), patterns=[], options=OPTIONS)
    assert not report.misses
    assert not report.kernels


def test_pointwise_code_and_indexing_are_no_miss(device):
    def block(x, w):
        y = F.dropout(F.softplus(F.gelu(x)) * F.silu(x).clamp(-1, 1), 0.5, training=False)
        y = y.masked_fill(x.tril() > 0, 0).type_as(w).roll(1, -1).repeat(1, 2, 1)
        y[:, 0] = w[torch.tensor([0, 1, 2], device=device)].T.T
        return F.pad(y, (1, 1)).chunk(2, 1), F.embedding(x.argmax(-1) % 10, w), F.leaky_relu(x).max(-1)

    assert not explained(block, *inputs(device)).misses


def test_counts_extremes_and_integer_scans_are_no_miss(device):
    def block(x, w):
        experts = x.argmax(-1).flatten()
        counts = torch.histc(experts.float(), bins=24, min=0, max=23)
        largest = w[0].scatter_reduce(0, experts, x[..., 0].flatten(), "amax")
        return counts.cumsum(0, dtype=torch.int32), counts.prod(dtype=torch.int64), largest, x.unique()

    assert not explained(block, *inputs(device)).misses


def test_a_divisor_is_a_constant_of_the_graph(device):
    """Inductor multiplies by a constant's reciprocal, and divides by a variable: other bits."""
    graphs = torch._dynamo.utils.counters["stats"]
    run, x = compiled(lambda x, scale: x / scale, dynamic=True), inputs(device)[0]
    run(x, 3.0)
    before = graphs["unique_graphs"]
    torch.testing.assert_close(run(x, 7.0), x / 7)
    assert graphs["unique_graphs"] > before


def test_ties_in_topk_go_to_the_first(device):
    x = torch.tensor([[1.0, 2.0] * 20], device=device)
    values, indices = compiled(lambda x: x.topk(3))(x)
    assert (values.tolist(), indices.tolist()) == ([[2, 2, 2]], [[1, 3, 5]])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.slow
def test_a_transformer_layer_has_the_same_bits_in_any_batch(dynamic, device):
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True, device=device)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("error", ".*not batch invariant")
        assert_batch_invariant(
            compiled(layer, dynamic=dynamic), torch.randn(2, 5, 32, device=device), sizes=[3]
        )


def test_products_have_the_same_bits_whether_or_not_the_einsum_pattern_takes_them(device):
    def block(x, w):
        return (
            torch.einsum("bhd,hdc->bhc", x, w),
            torch.einsum("bhd,hdc->bc", x, w),
            (x[..., None] * w).sum(2),
        )

    x, w = torch.randn(2, 3, 40, device=device), torch.randn(3, 40, 8, device=device)
    assert_batch_invariant(compiled(block), x, w, sizes=[3], batched=[0])
    reports = [fusion_backend.explain(block, options=o | INTERPRET)(x, w) for o in (INVARIANT, OPTIONS)]
    assert reports[0].matches
    assert all(map(torch.equal, reports[0].output, reports[1].output))


def test_a_direct_call_of_an_op_takes_its_invariant_form(device):
    planned = []
    token = plan_observer.set(lambda op, launches: planned.append(op))
    with interpret():
        compiled(lambda x, w: ops.einsum("bsk,nk->bsn", x, w))(*inputs(device))
    plan_observer.reset(token)
    assert (planned[0].product.invariant, planned[-1].product.invariant) == (False, True)


@torch.library.custom_op("invariant_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.softmax(-1)


opaque.register_fake(torch.empty_like)

MISSES = {
    "cumsum": lambda x, w: [x.cumsum(dim) for dim in (1, 2)],
    "prod": lambda x, w: x.argmax(-1).prod(-1, dtype=torch.float32),
    "scatter_reduce": lambda x, w: w.scatter_reduce(1, w.argmax(1, keepdim=True), w, "sum"),
    "convolution": lambda x, w: F.conv1d(x, w[:, :5, None]),
    "index_put": lambda x, w: x.index_put([w[0, :3].argmax()[None]], x[:1], accumulate=True),
    "rand_like": lambda x, w: torch.rand_like(x),
    "float64": lambda x, w: x.double().sum(-1),
    "opaque": lambda x, w: opaque(x),
}


@pytest.mark.parametrize("name", MISSES)
def test_what_stays_gives_one_warning_and_one_miss(name, device):
    line = f"{__file__}:{MISSES[name].__code__.co_firstlineno}"
    with pytest.warns(UserWarning, match="not batch invariant") as caught:
        [miss] = explained(MISSES[name], *inputs(device)).misses
    [warning] = [str(w.message) for w in caught if "not batch invariant" in str(w.message)]
    assert (miss.pattern, miss.source) == ("batch_invariant", line)
    assert name in miss.reason
    assert line in warning
    assert miss.reason in warning


def test_cpu_tensors_are_a_miss_without_the_interpreter():
    with pytest.warns(UserWarning, match="softmax runs on the cpu"), record_launches() as launched:
        fusion_backend.explain(lambda x: x.softmax(-1), options=INVARIANT)(torch.ones(2, 3))
    assert not launched


def test_an_inductor_option_that_would_break_it_is_refused():
    with pytest.raises(ValueError, match="needs Inductor's emulate_precision_casts"):
        fusion_backend.explain(torch.sin, options=INVARIANT | {"emulate_precision_casts": False})
