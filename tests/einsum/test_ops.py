"""`ops.einsum`, `ops.matmul_persistent` and `contract`: interpreted where there is no GPU."""

import contextlib
import random
from unittest import mock

import pytest
import torch

from fusion_backend import ops
from fusion_backend.codegen.products import tiles
from fusion_backend.codegen.products.contraction import ContractionOp
from fusion_backend.lowerings.einsum.functions import contract
from fusion_backend.testing import assert_accurate, interpret, record_launches, through_inductor


@pytest.fixture(autouse=True)
def interpreted(device):
    with interpret(), torch.device(device):
        yield


def strided(rng, shape, dtype):
    """Random values in a random layout: permuted, padded, stepped, offset and sometimes expanded."""
    order = rng.sample(range(len(shape)), len(shape))
    strides, span = [0] * len(shape), 1
    for dim in order:
        if rng.random() > 0.1:
            strides[dim] = span * rng.choice([1, 1, 1, 2])
            span = strides[dim] * shape[dim] + rng.choice([0, 0, 3])
    return torch.randn(span + 1).to(dtype).as_strided(shape, strides, rng.choice([0, 1]))


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.quick(20)
def test_random_contractions_agree_with_float64(seed):
    rng = random.Random(seed)
    letters = rng.sample("abcdeXYZ", rng.randint(1, 5))
    sizes = dict(
        zip(letters, rng.sample([1, 2, 2, 3, 5, rng.choice([17, 32, 70])], len(letters)), strict=True)
    )
    left, right = (rng.sample(letters, rng.randint(len(letters) // 2, len(letters))) for _ in range(2))
    left += left[:1] * (rng.random() < 0.15)  # a diagonal
    kept = [label for label in letters if label in left + right and rng.random() < 0.6]
    expr = f"{''.join(left)}, {''.join(right)} -> {''.join(kept)}"
    dtypes = [torch.bfloat16, torch.float16, torch.float32]
    a = strided(rng, [sizes[label] for label in left], rng.choice(dtypes))
    b = strided(rng, [sizes[label] if rng.random() > 0.1 else 1 for label in right], rng.choice(dtypes))
    exact = torch.einsum(expr, a.double(), b.double())
    c = strided(rng, exact.shape[rng.randint(0, exact.dim()) :], rng.choice(dtypes))
    d = torch.full(exact.shape[::-1], torch.nan).permute(tuple(reversed(range(exact.dim()))))
    with record_launches() as launched:
        assert ops.einsum(expr, a, b, d, c) is d
    assert launched
    torch.testing.assert_close(d.double(), exact + c, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("expr", ["...ij,...jk", "i...j,kj->...ki", "...j,...j->"])
def test_ellipsis_and_implicit_output(expr):
    a, b = torch.randn(2, 3, 4), torch.randn(3, 4) if "jk" not in expr else torch.randn(5, 1, 4, 2)
    torch.testing.assert_close(ops.einsum(expr, a, b), torch.einsum(expr, a, b))


@pytest.mark.parametrize("b", [3, 35], ids=["tiled", "split"])
def test_accumulating_writes_straight_into_d(b):
    x, y, d = torch.randn(b, 5, 64).bfloat16(), torch.randn(b, 7, 64).bfloat16(), torch.randn(5, 7)
    expected, version = d + 2 * torch.einsum("bmk,bnk->mn", x.double(), y.double()), d._version
    with record_launches() as launched:
        for _ in range(2):
            ops.einsum("bmk,bnk->mn", x, y, d, d)
    assert len(launched) == (2 if b == 3 else 4)
    assert any(argument is d for argument in launched[-1].arguments)
    assert d._version > version
    torch.testing.assert_close(d.double(), expected, rtol=1e-5, atol=1e-4)


def test_a_long_dot_product_is_split():
    a, b = torch.randn(2, 2100).half()
    with record_launches() as launched:
        result = ops.einsum("i,i", a, b, torch.empty(()))
    assert len(launched) == 2
    torch.testing.assert_close(result, a.float() @ b.float(), rtol=1e-5, atol=1e-4)


def test_c_may_be_another_view_of_d():
    a, b, d = torch.randn(40, 3), torch.randn(3, 40), torch.randn(40, 40)
    expected = a @ b + d.T
    torch.testing.assert_close(ops.einsum("mk,kn", a, b, d, d.T), expected)


def test_d_may_lie_between_the_rows_of_an_operand():
    memory, b = torch.randn(4, 8), torch.randn(4, 4)
    expected = memory[:, :4] @ b
    torch.testing.assert_close(ops.einsum("mk,kn", memory[:, :4], b, memory[:, 4:]), expected)


def test_float8_operands():
    a, b = torch.randn(5, 40).to(torch.float8_e4m3fn), torch.randn(40, 3).to(torch.float8_e5m2)
    result = ops.einsum("mk,kn", a, b)
    assert_accurate(result, a.bfloat16() @ b.bfloat16(), a.double() @ b.double())


@pytest.mark.parametrize("expr", ["bmk,bkn->mn", "bmk,bkn->nbm"])
def test_the_reference_is_the_same_function(expr):
    found = []
    args = torch.randn(2, 3, 5), torch.randn(2, 5, 1)
    with mock.patch.object(
        ContractionOp, "run", lambda op, tensors, _: found.append(op) or op.reference(*tensors)
    ):
        result = ops.einsum(expr, *args, c=torch.tensor(2.0))
    assert found
    torch.testing.assert_close(result, torch.einsum(expr, *args) + 2)


def test_empty_operands():
    assert ops.einsum("mk,kn", torch.ones(0, 3), torch.ones(3, 2)).shape == (0, 2)
    c = torch.randn(2)
    assert torch.equal(ops.einsum("mk,kn", torch.ones(3, 0), torch.ones(0, 2), c=c), c.expand(3, 2))


@pytest.mark.parametrize(
    ("expr", "message"),
    [
        ("mk->m", "two operands, not 1"),
        ("m'k,kn\n->mn", "is not a letter"),
        ("m..k,kn", "is not a letter"),
        ("mk,kn->mn->m", "is not a letter"),
        ("mkj,kn->mn", "names 3 dimensions, but a has 2"),
        ("mk,kn->mm", "'m' appears more than once"),
        ("mk,kn->mz", "'z' is in neither operand"),
        ("mk,nk->mn", "'k' has the size 3 in a, but 4 in b"),
        ("mm,kn->mn", "'m' is repeated in a with the sizes 2 and 3"),
    ],
)
def test_a_bad_expression_is_named(expr, message):
    with pytest.raises(ValueError, match=message):
        ops.einsum(expr, torch.ones(2, 3), torch.ones(3, 4))


def test_bad_tensors_are_named():
    a, b = torch.ones(4, 4), torch.ones(5, 4)
    for kwargs, error, message in [
        ({"d": a.T}, ValueError, "d overlaps a"),
        ({"d": b[1:]}, ValueError, "d overlaps b"),
        ({"d": torch.from_dlpack(b[1:])}, ValueError, "d overlaps b"),
        ({"d": torch.ones(4).expand(4, 4)}, ValueError, "d overlaps itself"),
        ({"d": torch.zeros(7).unfold(0, 4, 1)}, ValueError, "d overlaps itself"),
        ({"d": torch.zeros(16).as_strided((4, 4), (2, 3))}, ValueError, "d overlaps itself"),
        ({"d": torch.ones(4, 3)}, ValueError, r"d must have the shape \[4, 4\]"),
        ({"c": torch.ones(3)}, ValueError, "c has the shape .* does not broadcast"),
        ({"c": torch.ones(4, device="meta")}, ValueError, "c is on meta"),
        ({"c": torch.ones(4).long()}, TypeError, "c must be bfloat16, float16 or float32"),
    ]:
        with pytest.raises(error, match=message):
            ops.einsum("mk,kn", a, b[:4], **kwargs)
    with pytest.raises(ValueError, match=r"not \[4, 4\] and \[5, 4\]"):
        ops.matmul_persistent(a, b)
    with pytest.raises(TypeError, match="the same dtype"):
        ops.matmul_persistent(a, a.half())
    with pytest.raises(ValueError, match=r"bias must have the shape \[4\]"):
        ops.matmul_persistent(a, a, torch.ones(5))


def test_a_result_whose_rows_interleave_is_no_overlap(device):
    a, d = torch.randn(3, 3, device=device), torch.zeros(15, device=device).as_strided((3, 3), (3, 4))
    with interpret():
        torch.testing.assert_close(ops.einsum("mk,kn", a, a, d), a @ a)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_call_refuses_windows_that_overlap(dynamic):
    def into(a, d):
        return ops.einsum("mk,kn", a, a, d)

    a, compiled = torch.randn(4, 4), torch.compile(into, backend="eager", fullgraph=True, dynamic=dynamic)
    torch.testing.assert_close(compiled(a, torch.zeros(19).unfold(0, 4, 5)), a @ a)
    torch.testing.assert_close(compiled(a, torch.zeros(30).as_strided((4, 4), (4, 5))), a @ a)
    for d in (torch.zeros(7).unfold(0, 4, 1), torch.zeros(30).as_strided((4, 4), (2, 3))):
        with pytest.raises(Exception, match="d overlaps itself"):
            compiled(a, d)


def test_an_addend_that_overlaps_the_result_through_another_storage():
    a, b, memory = torch.randn(300, 16), torch.randn(16, 16), torch.randn(301, 16)
    expected = a @ b + memory[:-1]
    torch.testing.assert_close(
        ops.einsum("mk,kn", a, b, torch.from_dlpack(memory[1:]), memory[:-1]), expected
    )


def test_float32_is_exact():
    identity = torch.eye(20)
    assert torch.equal(ops.matmul_persistent(identity * 2049, identity), identity * 2049)


def test_a_float32_bias_is_added_before_the_rounding():
    a, bias = torch.tensor([[256.0, 1.0]]).bfloat16(), torch.tensor([-256.25])
    assert ops.matmul_persistent(a, torch.ones(2, 1).bfloat16(), bias).item() == 0.75


def test_contract_keeps_its_scalars():
    a, b, bias = torch.randn(3, 4), torch.randn(4, 5), torch.randn(5)
    expected = torch.addmm(bias, a, b, alpha=0.5, beta=-2)
    torch.testing.assert_close(contract("mk,kn", a, b, bias, alpha=0.5, beta=-2), expected)
    torch.testing.assert_close(contract("mk,kn", a, b, bias * torch.nan, beta=0), a @ b)


def test_a_long_invariant_sum_is_split_by_its_length_alone():
    a, b = torch.randn(17, tiles.INVARIANT_RUN + 5).half(), torch.randn(tiles.INVARIANT_RUN + 5, 3).half()
    with record_launches() as launched:
        full, first = ops.matmul_persistent(a, b), ops.matmul_persistent(a[:1], b)
    assert [launch.kernel.name for launch in launched] == ["einsum_split", "einsum_merge"] * 2
    assert torch.equal(first, full[:1])
    assert_accurate(full, a @ b, a.double() @ b.double())


def test_a_row_has_the_same_bits_in_any_batch_and_layout():
    a, b = torch.randn(37, 100), torch.randn(100, 9)
    full = ops.matmul_persistent(a, b)
    assert torch.equal(ops.matmul_persistent(a[20], b), full[20])
    assert torch.equal(
        ops.matmul_persistent(a[1:].view(4, 9, 100), b.T.contiguous().T).flatten(0, 1), full[1:]
    )


@pytest.mark.parametrize("expr", ["mk,kn->mn", "kk,mk->m", "mk,jn->n"])
def test_gradients(expr):
    args = [torch.randn(*shape, requires_grad=True) for shape in [(4, 4), (4, 4), (4,)]]
    ours, theirs = ops.einsum(expr, *args[:2], c=args[2]), torch.einsum(expr, *args[:2]) + args[2]
    upstream = torch.randn_like(ours)
    with record_launches() as launched:
        found = torch.autograd.grad(ours, args, upstream)
    assert len(launched) == 2 or ours.is_cuda  # There, autograd has a thread of its own.
    torch.testing.assert_close(found, torch.autograd.grad(theirs, args, upstream))


def test_gradients_of_gradients():
    def penalty(linear, a, b, bias):
        first = torch.autograd.grad(linear(a, b, bias).square().sum(), (a, bias), create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in first), (a, b, bias))

    args = [torch.randn(*shape, requires_grad=True) for shape in [(3, 4), (4, 5), (5,)]]
    expected = penalty(lambda a, b, bias: a @ b + bias, *args)
    torch.testing.assert_close(penalty(ops.matmul_persistent, *args), expected, rtol=1e-4, atol=1e-4)


def test_one_compiled_graph_serves_every_row_count(device):
    def layer(a, b, d):
        return ops.einsum("mk,kn->mn", ops.matmul_persistent(a, b), b, d, d)

    compiled, b = torch.compile(layer, backend="fusion", fullgraph=True), torch.randn(16, 16)
    with through_inductor() if device == "cpu" else contextlib.nullcontext():
        for stance, rows in (("default", 5), ("fail_on_recompile", 70)):
            a, d = torch.randn(rows, 16), torch.randn(rows, 16)
            for tensor in (a, d):
                torch._dynamo.mark_dynamic(tensor, 0)
            expected = d + a @ b @ b
            with torch.compiler.set_stance(stance):
                compiled(a, b, d)
            torch.testing.assert_close(d, expected, rtol=1e-4, atol=1e-4)
