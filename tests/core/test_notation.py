"""Each rule means what its PyTorch op means, in terms, in generated code and in gradients."""

import itertools
import random
from dataclasses import dataclass

import pytest
import sympy
import torch
import torch.nn.functional as F

from fusion_backend.codegen.device import GPUS
from fusion_backend.codegen.op import TemplateOp
from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.codegen.tile import Tile
from fusion_backend.ir import gradient
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.evaluate import compute, on_tensors
from fusion_backend.lowerings.mhc.operands import TEMPLATES
from fusion_backend.matching.by_example.formula import Formula
from fusion_backend.matching.by_example.signature import Signature
from fusion_backend.testing import compile_kernels


@pytest.mark.parametrize("seed", range(20))
def test_chains_of_reshapes_and_permutations_keep_each_element(seed):
    rng = random.Random(seed)
    tensor = source = torch.arange(2 * 3 * 4 * 6).view(2, 3, 4, 6)
    steps = []
    for _ in range(3):
        order = rng.sample(range(tensor.dim()), tensor.dim())
        before = tensor.permute(order)
        tensor = before.reshape(rng.choice([(144,), (6, 24), (12, 1, 12), (4, 9, 4), (2, 3, 4, 6), (3, 48)]))
        steps.append((order, before.shape, tensor.shape))
    indices = axes = ix.axes_for(tensor.shape)
    for order, before, after in reversed(steps):
        moved = ix.reshape(indices, after, before)
        indices = [moved[order.index(dim)] for dim in range(len(order))]
    position = ix.flatten(indices, source.shape)
    for point in itertools.product(*map(range, tensor.shape)):
        assert compute(position, dict(zip(axes, point, strict=True)).__getitem__) == tensor[point]


def test_symbolic_sizes_cancel():
    shape = [ix.size_symbol("batch"), ix.size_symbol("length"), sympy.Integer(4)]
    position = ix.Axis("p", ix.numel(shape))
    assert ix.flatten(ix.unflatten(position, shape), shape) == position


@dataclass(frozen=True)
class Hole(TemplateOp, name="test_hole"):
    """One term as a kernel of its own."""

    inputs: tuple = ()
    axes: tuple = ()
    term: tm.Term = None

    @property
    def outputs(self):
        return [Buffer("out", tuple(axis.size for axis in self.axes), self.term.dtype)]

    def plan(self, planner):
        stores = {self.outputs[0][self.axes]: self.term}
        tile = Tile(planner, {ix.Axis("token", 1): 1}, [*stores, self.term])
        planner.launch(
            TEMPLATES / "mhc_pre_backward_gates.py.jinja", [1], tile=tile, tokens=1, code=tile.store(stores)
        )


def _rounds(x, y):
    u = y
    for _ in range(6):
        x, u = x / x.abs().sum(0) + u, (u * x).tanh()
    return x + u


FUNCTIONS = {
    "unary": lambda x, y: (
        x.abs().add(1).log() + y.sin() * x.cos() - x.erf() + y.expm1() + x.square().log1p() - x.exp2()
    ),
    "powers": lambda x, y: (x.abs() + 1) ** y + 2**x + (y * y + 1) ** -1.5 + x**3 + (x * x + 1).log2().sqrt(),
    "activations": lambda x, y: (
        F.gelu(x)
        + F.gelu(y, approximate="tanh")
        + F.softplus(x, 2, 1)
        + F.logsigmoid(y)
        + F.leaky_relu(x, 0.3)
    ),
    "ties": lambda x, y: (
        (x - x.detach()).relu()
        + (y - y.detach()).clamp(0, 1)
        + torch.maximum(x, x.detach())
        + torch.min(x, y)
    ),
    "extremes": lambda x, y: (
        x.amax(0) + y.min(1, keepdim=True)[0] + (x - x.detach()).max(0)[0] + (y - y.detach()).amin()
    ),
    "alpha": lambda x, y: (
        torch.sub(x, y, alpha=3) + torch.rsub(x, 2, alpha=0.5) + torch.addcdiv(x, y, x.exp(), value=2)
    ),
    "masks": lambda x, y: (
        torch.where((x > 0) & ~(y >= 0.5) | (x == y), x, 2.0).masked_fill(y < -1, 3) + y.tril(1) + (x > y) * x
    ),
    "norms": lambda x, y: (
        F.layer_norm(x, (5,), y[0], y[1])
        + x.var(0) * x.std(0)
        + y.norm(dim=1, keepdim=True)
        + x.logsumexp((0, 1))
    ),
    "softmaxes": lambda x, y: x.softmax(0) * y.log_softmax(-1) + x[:1].expand(3, 5).sum(0),
    "products": lambda x, y: (
        (x @ y.T) @ x + torch.tensordot(x, y, 2) + torch.einsum("ii->i", x[:, :3])[:, None] + x[0].dot(y[1])
    ),
    "views": lambda x, y: (
        x.flip(1) + y.T.reshape(3, 5) + x[-1, None, ::2].repeat(1, 2)[:, 1:] + y.flatten()[-5:]
    ),
    "gathers": lambda x, y: (
        torch.cat([x[:, :2], y[:, 1:4]], 1) + x[(y[:, 0] > 0).long() - 1] + torch.stack(y.unbind(0)[::-1])
    ),
    "constants": lambda x, y: x * torch.arange(1, 11, 2) + torch.eye(3, 5) * y + torch.full_like(x, 2).exp(),
    "rounding": lambda x, y: (
        x.bfloat16().float() + y * y.detach().to(torch.float8_e4m3fn).float() + (x * 4).int()
    ),
    "diagonals": lambda x, y: torch.diag_embed(x.diagonal(1)) @ y + x.diagonal(-1, 1, 0)[:, None],
    "literals": lambda x, y: x * torch.tensor(3.0) + y.masked_fill(x > 0, torch.inf).nan_to_num(posinf=7),
    "ldexp": lambda x, y: torch.ldexp(x, y) + torch.ldexp(x.detach() * 2.0**-126, (y * 2).int() + 128),
    "rounds": _rounds,
}


def as_term(function, inputs):
    signature = Signature("test", lambda: inputs)
    formula = Formula("test", function, signature.examples, signature.labels)
    axes = ix.fresh_axes((3, 5))
    return (
        tuple(formula.parameters.values()),
        axes,
        tm.substitute(formula.terms[0], dict(zip(ix.axes_for((3, 5)), axes, strict=True))),
    )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_terms_kernels_and_gradients_equal_pytorch(name):
    inputs = [torch.randn(3, 5, requires_grad=True) for _ in range(2)]
    buffers, axes, term = as_term(FUNCTIONS[name], inputs)
    expected, seed = FUNCTIONS[name](*inputs), torch.randn(3, 5)
    close = {"rtol": 1e-2, "atol": 1e-2} if name == "rounding" else {"rtol": 1e-4, "atol": 1e-5}
    torch.testing.assert_close(on_tensors(buffers, inputs)(term, axes), expected)
    plain = [t.detach() for t in inputs]
    torch.testing.assert_close(Hole(buffers, axes, term)(*plain)[0], expected, rtol=1e-4, atol=1e-5)

    seed_buffer, nothing = Buffer("seed", (3, 5), torch.float32), ix.Axis("token", 1)
    found = gradient.of_reads([(term, seed_buffer[axes], axes)], lambda read: True, nothing)
    [flat] = ix.fresh_axes([15], {axis for part in tm.walk([*found, *found.values()]) for axis in part.free})
    for buffer, grad in zip(buffers, torch.autograd.grad(expected, inputs, seed), strict=True):
        parts = [(ix.flatten(read.indices, (3, 5)), g) for read, g in found.items() if read.tensor == buffer]
        [ours] = Hole((*buffers, seed_buffer), (flat,), gradient.scattered(parts, flat, nothing))(
            *plain, seed
        )
        torch.testing.assert_close(ours.view(3, 5), grad, **close)


def test_reads_that_share_no_element_keep_their_positions_and_others_are_scattered():
    row, column, token = ix.Axis("r0", 2), ix.Axis("r1", 3), ix.Axis("token", 1)
    grads, taken = Buffer("grads", (2, 3), torch.float32), {row, column}
    matrix, vector = (4 + row + 2 * column, grads[row, column]), (1 + row, grads[row, 0])
    found = gradient.placed([matrix, vector], 12, token, taken)
    assert {ix.bounds(at): grad.op for at, grad in found.items()} == {
        (0, 0): "const", (1, 2): "read", (3, 3): "const", (4, 9): "read", (10, 11): "const",
    }  # fmt: skip
    for other in (3 + row, 2 * row, row + column, 11 + row):
        [position] = gradient.placed([matrix, (other, vector[1])], 12, token, taken)
        assert ix.bounds(position) == (0, 11)


def test_every_operation_compiles():
    inputs = [torch.randn(3, 5), torch.randn(3, 5)]
    everything = Hole(*as_term(lambda x, y: sum(f(x, y) for f in FUNCTIONS.values()), inputs))
    [binary] = compile_kernels(everything, *inputs)
    assert "for _ in range(" in binary.kernel.source


def test_extremes_return_nan():
    inputs = [torch.randn(3, 5), torch.randn(3, 5)]
    inputs[0][1, 2] = inputs[1][0, 4] = float("nan")

    def function(x, y):
        return x.amax(0) + y.relu()

    torch.testing.assert_close(
        Hole(*as_term(function, inputs))(*inputs)[0], function(*inputs), equal_nan=True
    )


def test_a_thousand_rounds_make_the_same_code_as_ten():
    def source(rounds):
        x, axes = Buffer("x", (3, 5), torch.float32), ix.fresh_axes((3, 5))
        term = x[axes]
        for axis in axes * rounds:
            term = term / tm.reduce("sum", [axis], term)
        return Hole((x,), axes, term).launches(((5, 1),), GPUS[90])[0].kernel.source

    assert source(1000) == source(10).replace("range(10)", "range(1000)")


def test_a_stride_past_32_bits_is_widened_even_along_a_size_of_one():
    x, sample, column = Buffer("x", (1, 8), torch.float32), ix.Axis("sample", 1), ix.Axis("column", 8)
    planner = Planner([x], {"x": (2**31, 1)}, GPUS[90])
    assert "tl.cast(sample, tl.int64)" in Tile(planner, {column: 8}).pointer(x[sample, column])
