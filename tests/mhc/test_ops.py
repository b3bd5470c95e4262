import dataclasses

import pytest
import torch

from fusion_backend import ops
from fusion_backend.codegen.device import trying
from fusion_backend.codegen.op import CUSTOM_OPS
from fusion_backend.lowerings.mhc import functions, tiles
from fusion_backend.lowerings.mhc.post import MhcPostBackward
from fusion_backend.lowerings.mhc.pre import MhcPostPre
from fusion_backend.lowerings.mhc.pre_backward import gradient_op
from fusion_backend.testing import assert_accurate, interpret, record_launches
from tests.support.mhc.post import post_inputs
from tests.support.mhc.spellings import TOLERANCE, mhc_inputs
from tests.support.running import compiled, gradients

CONSTANTS = (0.3, 0.05, 0.02, 2.0, 3)


def assert_like_reference(op, reference, inputs):
    with interpret(), record_launches() as launched:
        actual = gradients(op, *inputs)
    assert launched
    exact = gradients(reference, *(t.detach().double().requires_grad_(t.requires_grad) for t in inputs))
    assert_accurate(actual, gradients(reference, *inputs), exact, rtol=1e-4, atol=1e-5)
    return launched


@pytest.mark.parametrize(
    ("tokens", "n", "hidden"), [((), 4, 32), ((2, 17), 2, 50), ((5,), 8, 9), ((520,), 2, 8)]
)
@pytest.mark.quick(2)
def test_pre(tokens, n, hidden):
    inputs = [
        t.requires_grad_(tokens != (520,) or t.dim() == 2)
        for t in mhc_inputs(*tokens, n=n, hidden=hidden, sigma=0.2)
    ]
    assert_like_reference(
        lambda *a: ops.mhc_pre_big_fuse(*a, *CONSTANTS),
        lambda *a: functions.pre_reference(*a, *CONSTANTS),
        inputs,
    )


def test_post():
    y, x, post, comb = (t.requires_grad_() for t in post_inputs(2, 3))
    assert_like_reference(ops.mhc_post, functions.post_reference, [y, x, post.unsqueeze(-1), comb])


@pytest.mark.parametrize(("hint", "splits"), [(1, 1), (3, 3), (1000, 6)])
def test_n_splits_is_a_hint(hint, splits):
    inputs = mhc_inputs(5, hidden=192, sigma=0.02)
    row = tiles.PRODUCT[1]
    with interpret(), trying(row, dataclasses.replace(row.stored, depth=128)), record_launches() as launched:
        results = ops.mhc_pre_big_fuse(*inputs, n_splits=hint)
    assert launched[0].grid == (splits,)
    torch.testing.assert_close(results[:2], ops.mhc_pre_big_fuse(*inputs)[:2], **TOLERANCE)


def test_cpu_tensors_run_the_reference():
    with record_launches() as launched:
        post, comb, mixed = ops.mhc_pre_big_fuse(*mhc_inputs(2, 3))
    assert (post.shape, comb.shape, mixed.shape) == ((2, 3, 4, 1), (2, 3, 4, 4), (2, 3, 32))
    assert not launched


def test_no_tokens():
    inputs = [t.requires_grad_() for t in mhc_inputs(2, 0)]
    with interpret():
        post, comb, mixed = ops.mhc_pre_big_fuse(*inputs)
        out = ops.mhc_post(mixed, inputs[0], post, comb)
        out.sum().backward()
    assert out.shape == (2, 0, 4, 32)
    assert not any(t.grad.any() for t in inputs)


@pytest.mark.parametrize("backend", ["fusion", "inductor"])
def test_under_compile_with_symbolic_numbers(backend):
    def model(x, w, scale, base, eps):
        return ops.mhc_pre_big_fuse(x, w, scale, base, eps, sinkhorn_repeat=3)

    function = (
        compiled(model, dynamic=True, fullgraph=True)
        if backend == "fusion"
        else torch.compile(model, dynamic=True, fullgraph=True)
    )
    for tokens, eps in [(5, 0.1), (7, 0.4)]:
        inputs = mhc_inputs(tokens, dtype=torch.float32)
        with interpret(), record_launches() as launched:
            results = function(*inputs, eps)
        assert len(launched) == 2
        torch.testing.assert_close(results, model(*inputs, eps), **TOLERANCE)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("residual", torch.ones(8)),
        ("residual", torch.ones(2, 9, 32)),
        ("residual", torch.ones(2, 4, 32, dtype=torch.int8)),
        ("fn", torch.ones(128, 24)),
        ("fn", torch.ones(24, 128, device="meta")),
        ("fn", None),
        ("mhc_scale", torch.ones(1)),
        ("mhc_base", torch.ones(23)),
        ("rms_eps", "1e-6"),
        ("mhc_post_mult_value", torch.ones(())),
        ("sinkhorn_repeat", 0),
        ("sinkhorn_repeat", 2.5),
        ("n_splits", -1),
    ],
)
def test_pre_names_a_bad_argument(name, value):
    arguments = dict(zip(["residual", "fn", "mhc_scale", "mhc_base"], mhc_inputs(2), strict=True))
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        ops.mhc_pre_big_fuse(**arguments | {name: value})


@pytest.mark.parametrize("name", ["layer_output", "post_mix", "comb_mix"])
def test_post_names_a_bad_argument(name):
    arguments = dict(zip(["layer_output", "residual", "post_mix", "comb_mix"], post_inputs(2), strict=True))
    with pytest.raises(ValueError, match=f"^{name} must have the shape"):
        ops.mhc_post(**arguments | {name: arguments[name][:1]})


@pytest.mark.parametrize(
    "name", ["mhc_pre", "mhc_post", "mhc_post_pre", "mhc_pre_backward", "mhc_post_backward"]
)
@pytest.mark.quick(2)
def test_opcheck(name):
    wide = torch.float32
    pre, post = (
        functions.pre_step(2, 8, (wide,) * 4, True, None, *CONSTANTS),
        functions.post_step(2, 8, *(wide,) * 4),
    )
    op = {
        "mhc_pre": pre,
        "mhc_post": post,
        "mhc_post_pre": MhcPostPre.of(post, pre),
        "mhc_pre_backward": gradient_op(pre, (True,) * 4, True),
        "mhc_post_backward": MhcPostBackward(post, (True,) * 4),
    }[name]
    shapes = [[int(size) if size.is_Integer else 5 for size in buffer.shape] for buffer in op.inputs]
    tensors = [torch.rand(shape, requires_grad="backward" not in name) for shape in shapes]
    assert set(torch.library.opcheck(CUSTOM_OPS[name], (tensors, [], op.key)).values()) == {"SUCCESS"}
