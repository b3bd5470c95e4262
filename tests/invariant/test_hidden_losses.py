"""Invariance is kept, or its loss is named; and what is exact gets no warning."""

import inspect
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import fusion_backend
from fusion_backend._torch import ordering
from tests.support.invariant.models import INVARIANT, compiled
from tests.support.running import INTERPRET, gradients

pytestmark = pytest.mark.filterwarnings("error:.*not batch invariant")
OPTIONS = INVARIANT | INTERPRET


def explained(function, *args):
    return fusion_backend.explain(function, options=OPTIONS)(*args)


@pytest.mark.parametrize("heads", [1, 4])
@pytest.mark.quick(1)
def test_quantised_keys_of_one_head_fuse_alone_as_in_a_batch(heads, device, left):
    def attend(q, codes, scales, plain):
        return (q @ (codes * scales).mT / 4).softmax(-1) @ plain

    q, scales, plain = (
        torch.randn(2, *shape, device=device) for shape in [(heads, 1, 16), (1, 70, 1), (1, 70, 16)]
    )
    args = q, torch.randint(-127, 128, plain.shape, dtype=torch.int8, device=device), scales / 64, plain
    alone, both = (explained(attend, *(t[:batch] for t in args)) for batch in (1, 2))
    assert [match.pattern for match in alone.matches + both.matches] == ["quantized_attention"] * 2
    assert torch.equal(alone.output, both.output[:1])
    torch.testing.assert_close(both.output, attend(*args))


def test_norms_of_what_is_not_finite(device, left):
    def norm(x):
        return [torch.linalg.vector_norm(x, order, -1) for order in (0, 1, 2, 3, -1, math.inf, -math.inf)]

    x = torch.tensor([[1, math.nan, 0], [2, -math.inf, 0], [0, 0, 0], [1, 2, -3]], device=device)
    torch.testing.assert_close(compiled(norm, device)(x), norm(x), equal_nan=True)


GRADIENTS = {
    "pad_1d": lambda x: F.pad(x[0], (40, 3), "replicate"),
    "pad_2d": lambda x: F.pad(x, (30, -1, 2, 20), "replicate"),
    "pad_3d": lambda x: F.pad(x, (1, 9, 0, 2, 7, 1), "replicate"),
    "embedding": lambda x: F.embedding(torch.arange(500, device=x.device) % 3, x[0, 0], padding_idx=1),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_no_gradient_is_added_with_atomics(name, device, monkeypatch):
    """The backward graph is taken where Inductor would generate code for it, and is run as it stands."""
    graphs = []

    def run_as_it_stands(graph, *args, **kwargs):
        graphs.append(graph)
        return torch._functorch.aot_autograd.make_boxed_func(graph.forward)

    monkeypatch.setattr("fusion_backend._torch.backward.inner_compiler", lambda: run_as_it_stands)
    x = torch.randn(2, 3, 4, 5, device=device, requires_grad=True)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        actual = gradients(compiled(GRADIENTS[name], device), x)
    torch.testing.assert_close(actual, gradients(GRADIENTS[name], x))
    targets = [str(node.target) for node in graphs[-1].graph.nodes]
    assert any(target.startswith("fusion.") for target in targets)
    assert not [target for target in targets if "_put" in target or "backward" in target]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.pad(x, (90, 70, 80, 60), "replicate"),
        lambda x: F.pad(x, (9, 7, 8, 6), "reflect"),
        lambda x: F.max_pool2d(x, 9, 1),
        lambda x: F.interpolate(x, scale_factor=5, mode="bilinear"),
    ],
    ids=["replicate", "reflect", "max_pool", "interpolate"],
)
def test_gradients_have_the_same_bits_on_every_run(function):
    x = torch.randn(4, 8, 32, 32, device="cuda").to(memory_format=torch.channels_last).requires_grad_()
    run, grad = compiled(function), torch.randn_like(function(x))
    first, *others = (torch.autograd.grad(run(x), x, grad)[0] for _ in range(20))
    assert all(torch.equal(first, other) for other in others)
    torch.testing.assert_close(first, torch.autograd.grad(function(x), x, grad)[0], rtol=1e-3, atol=1e-3)


def count(ids):
    return torch.full((8,), 0.0, device=ids.device).index_put((ids,), torch.tensor(1.0), accumulate=True)


def test_a_number_on_the_cpu_is_added_on_the_device_of_the_zeros():
    with FakeTensorMode():
        ids = torch.zeros(5, dtype=torch.int64, device="meta")
        graph = make_fx(count)(ids)
        ordering.order_additions(graph)
        assert "add_in_order" in graph.code
        assert graph(ids).device == ids.device


@pytest.mark.gpu
def test_a_number_on_the_cpu_is_added_to_zeros_on_a_gpu():
    ids = torch.randint(8, (100,), device="cuda")
    with pytest.warns(UserWarning, match="index_put"):
        torch.testing.assert_close(compiled(count)(ids), count(ids))


def causal_mask(x):
    def is_live(sample, query, key):
        return (key <= query) & (x[sample[None], key[None], 0][0].abs() * 2 > 1)

    for dims in [(None, None, 0), (None, 0, None), (0, None, None)]:
        is_live = torch.vmap(is_live, dims)
    samples, positions = (torch.arange(size, device=x.device) for size in x.shape[:2])
    return is_live(samples, positions, positions)


EXACT = {
    "mask_under_vmap": causal_mask,
    "cross_entropy": lambda x: F.cross_entropy(x.mT, x.argmin(-1), reduction="none"),
    "losses": lambda x: [
        loss(x.sigmoid(), x.cos().abs(), reduction="none")
        for loss in (F.huber_loss, F.smooth_l1_loss, F.binary_cross_entropy_with_logits)
    ],
}


@pytest.mark.parametrize("name", EXACT)
def test_what_is_exact_is_no_miss(name, device, left):
    x = torch.randn(2, 5, 8, device=device)
    report = explained(EXACT[name], x)
    assert not report.misses
    torch.testing.assert_close(report.output, EXACT[name](x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.vmap(lambda row: row.sum(-1))(x),
        lambda x: torch.vmap(lambda row: torch.randint_like(row.long(), 9), randomness="different")(x),
        lambda x: F.cross_entropy(x.mT, x.argmin(-1)),
    ],
    ids=["sum_under_vmap", "random_under_vmap", "mean_loss"],
)
def test_its_relatives_that_reduce_or_draw_still_warn(function, device, left):
    with pytest.warns(UserWarning, match="not batch invariant"):
        assert explained(function, torch.randn(2, 5, 8, device=device)).misses


def calls_disabled(x):
    return torch.compiler.disable(torch.softmax)(x.cos(), -1).sin()  # here


def breaks_in_a_loop(x):
    for _ in range(2):
        x = x.softmax(-1)
        print(end="")  # here
    return x


@pytest.mark.parametrize("function", [calls_disabled, breaks_in_a_loop])
def test_a_graph_break_under_torch_compile_warns_once_with_its_line(function, device, left):
    """Dynamo never calls a backend for the loop, and after the first compile would not look at it again."""
    lines, first = inspect.getsourcelines(function)
    line = first + next(at for at, text in enumerate(lines) if "# here" in text)
    x = torch.randn(2, 3, device=device)
    torch.compile(function, backend="eager")(x)
    torch.compile(function, backend=fusion_backend.backend, options=INTERPRET)(x)
    run = torch.compile(function, backend=fusion_backend.backend, options=OPTIONS)
    for _ in range(2):
        with pytest.raises(UserWarning, match=f"{__file__}:{line}: not batch invariant: .* graph breaks"):
            run(x)
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.testing.assert_close(run(x), function(x))
    assert sum("not batch invariant" in str(warning.message) for warning in caught) == 1


def test_the_recompile_limit_under_torch_compile_warns(device, left):
    run = torch.compile(lambda x, name: x * len(name), backend=fusion_backend.backend, options=OPTIONS)
    with torch._dynamo.config.patch(recompile_limit=1):
        run(torch.ones(3, device=device), "a")
        with pytest.warns(UserWarning, match="not batch invariant: .* ran uncompiled"):
            run(torch.ones(3, device=device), "bc")
