"""Changes to one call of a program, as plain PyTorch.

Each takes the arguments of the calls that it names. Where it raises, or its result is not as promised,
it does not apply; so none needs a condition.
"""

import collections
import re
import string

import einops
import torch
import torch.nn.functional as F
from einops.layers.torch import Rearrange

RESPELLINGS = collections.defaultdict(list)  # the same values
EDITS = collections.defaultdict(list)  # other values, of the same shape and dtype
RESULT = "any result"  # takes the result of a call in place of its arguments


def _register(table):
    def for_calls(*names):
        def register(function):
            for name in names:
                table[name].append(function)
            return function

        return register

    return for_calls


respelling, edit = _register(RESPELLINGS), _register(EDITS)


@respelling(RESULT)
def cloned(x):
    return x.clone()


@respelling(RESULT)
def made_contiguous(x):
    return x.contiguous()


@respelling(RESULT)
def flattened_and_back(x):
    return x.reshape(-1).reshape(x.shape)


@respelling(RESULT)
def stored_transposed(x):
    return x.mT.contiguous().mT


@respelling(RESULT)
def stored_with_the_first_axis_last(x):
    return x.movedim(0, -1).contiguous().movedim(-1, 0)


@respelling(RESULT)
def with_an_axis_and_without(x):
    return x[None, ...].squeeze(0)


@respelling(RESULT)
def sliced_whole(x):
    return x[..., : x.shape[-1]]


@respelling(RESULT)
def widened_and_back(x):
    assert x.is_floating_point()
    return x.float().to(x.dtype)


_TRANSPOSE = Rearrange("... a b -> ... b a")


@respelling(RESULT)
def rearranged_and_back(x):
    return einops.rearrange(
        einops.rearrange(x, "... a b -> ... (b a)"), "... (b a) -> ... a b", b=x.shape[-1]
    )


@respelling(RESULT)
def through_einops_layers(x):
    assert x.dim() >= 2
    return _TRANSPOSE(_TRANSPOSE(x))


@respelling(RESULT)
def packed_and_unpacked(x):
    return einops.unpack(*einops.pack([x], "* last"), "* last")[0]


@respelling("mul")
def mul_by_einops(a, b):
    return einops.einsum(a, b, "..., ... -> ...")


@respelling("einsum")
def einsum_by_einops(equation, a, b):
    return einops.einsum(a, b, " ".join(re.findall(r"\.\.\.|->|[\w,]", equation)))


@respelling("matmul", "bmm", "mm")
def product_by_einops(a, b):
    return einops.einsum(a, b, "... m k, ... k n -> ... m n")


def _by_einops_reduce(name):
    def by_einops_reduce(x, dim, keepdim=False):
        axes = list(string.ascii_lowercase[: x.dim()])
        kept = [axis if at != dim % x.dim() else "1" * keepdim for at, axis in enumerate(axes)]
        return einops.reduce(x, f"{' '.join(axes)} -> {' '.join(kept)}", name)

    respelling(name)(by_einops_reduce)


_by_einops_reduce("sum")
_by_einops_reduce("mean")


@respelling("repeat_interleave")
def repeat_by_einops(x, repeats, dim):
    axes = list(string.ascii_lowercase[: x.dim()])
    repeated = [f"({axis} z)" if at == dim % x.dim() else axis for at, axis in enumerate(axes)]
    return einops.repeat(x, f"{' '.join(axes)} -> {' '.join(repeated)}", z=repeats)


@respelling("add")
def add_commuted(a, b):
    return b + a


@respelling("add")
def add_by_keyword(a, b):
    return torch.add(other=b, input=a, alpha=1)


@respelling("add")
def add_in_place(a, b):
    return a.clone().add_(b)


@respelling("mul")
def mul_commuted(a, b):
    return b * a


@respelling("mul")
def mul_as_method(a, b):
    return a.mul(other=b)


@respelling("mul")
def mul_in_place(a, b):
    return a.clone().mul_(b)


@respelling("mul")
def mul_expanded(a, b):
    shape = torch.broadcast_shapes(a.shape, b.shape)
    return a.expand(shape) * b.expand(shape)


@respelling("mul")
def mul_by_einsum(a, b):
    return torch.einsum("...,...->...", a, b)


@respelling("truediv", "div")
def times_the_reciprocal(a, b):
    return a * (1 / b)


@respelling("truediv", "div")
def div_in_place(a, b):
    return a.clone().div_(b)


@respelling("sub")
def plus_the_negative(a, b):
    return a + -b


@respelling("square", "pow")
def times_itself(x, exponent=2):
    return x * x


@respelling("square", "pow")
def to_the_second(x, exponent=2):
    return x**2.0


@respelling("rsqrt")
def over_the_root(x):
    return 1 / x.sqrt()


@respelling("rsqrt")
def to_minus_a_half(x):
    return x.pow(-0.5)


@respelling("sigmoid")
def sigmoid_spelt_out(x):
    return 1 / (1 + torch.exp(-x))


@respelling("silu")
def silu_spelt_out(x):
    return torch.sigmoid(x) * x


@respelling("mean")
def sum_over_count(x, dim, keepdim=False):
    return x.sum(dim, keepdim) / x.shape[dim]


@respelling("sum")
def mean_times_count(x, dim, keepdim=False):
    return x.mean(dim, keepdim) * x.shape[dim]


def _spelt_otherwise(name):
    reduce = getattr(torch, name)

    @respelling(name)
    def by_the_other_number_of_its_axis(x, dim, keepdim=False):
        return reduce(input=x, dim=[dim - x.dim() if dim >= 0 else dim + x.dim()], keepdim=keepdim)

    @respelling(name)
    def with_its_axis_last(x, dim, keepdim=False):
        result = reduce(x.movedim(dim, -1), -1)
        return result.unsqueeze(dim) if keepdim else result

    def over_another_axis(step):
        @edit(name)
        def over_another_axis(x, dim, keepdim=False):
            return reduce(x, (dim + step) % x.dim()).reshape(reduce(x, dim, keepdim).shape)

    over_another_axis(1), over_another_axis(-1)


for _name in ("sum", "mean", "logsumexp"):
    _spelt_otherwise(_name)


@respelling("softmax")
def softmax_spelt_out(x, dim):
    weights = (x - x.amax(dim, keepdim=True)).exp()
    return weights / weights.sum(dim, keepdim=True)


@respelling("softmax")
def softmax_over_the_first_axis(x, dim):
    return F.softmax(x.transpose(dim, 0), dim=0).transpose(0, dim)


@respelling("softmax")
def exp_of_log_softmax(x, dim):
    return x.log_softmax(dim).exp()


@respelling("log_softmax")
def less_the_logsumexp(x, dim):
    return x - x.logsumexp(dim, keepdim=True)


@respelling("log_softmax")
def log_softmax_spelt_out(x, dim):
    shifted = x - x.detach().amax(dim, keepdim=True)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


@respelling("cross_entropy")
def nll_of_log_softmax(logits, labels, **options):
    return F.nll_loss(logits.log_softmax(1), labels, **options)


@respelling("gather")
def gather_along_the_first_axis(x, dim, index):
    return x.transpose(dim, 0).gather(0, index.transpose(dim, 0)).transpose(0, dim)


@respelling("masked_fill")
def fill_by_where(x, mask, value):
    return torch.where(~mask, x, value)


@respelling("masked_fill")
def fill_in_place(x, mask, value):
    return x.clone().masked_fill_(mask, value)


@respelling("matmul", "bmm", "mm")
def product_by_einsum(a, b):
    return torch.einsum("...ik,...kj->...ij", a, b)


@respelling("matmul", "bmm", "mm")
def product_transposed(a, b):
    return (b.mT @ a.mT).mT


@respelling("matmul", "mm")
def product_by_linear(a, b):
    return F.linear(a, b.T)


@respelling("linear")
def linear_by_tensordot(x, weight):
    return torch.tensordot(x, weight, ([-1], [1]))


@respelling("einsum")
def einsum_commuted(equation, a, b):
    left, right, result = equation.replace("->", ",").split(",")
    return torch.einsum(f"{right},{left}->{result}", b, a)


@respelling("einsum")
def einsum_with_other_letters(equation, a, b):
    letters = dict(zip(string.ascii_lowercase, string.ascii_uppercase[::-1], strict=True))
    return torch.einsum("".join(letters.get(c, c) for c in equation), [a, b])


@respelling("repeat_interleave")
def repeat_by_expanding(x, repeats, dim):
    shape = [*x.shape[: dim + 1], repeats, *x.shape[dim + 1 :]]
    return x.unsqueeze(dim + 1).expand(shape).flatten(dim, dim + 1)


@respelling("rms_norm")
def rms_norm_spelt_out(x, shape, weight=None, eps=2.0**-23):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


@edit(RESULT)
def transposed(x):
    return x.mT


@edit(RESULT)
def first_axes_swapped(x):
    return x.transpose(0, 1)


@edit(RESULT)
def transposed_and_read_in_order(x):
    return x.transpose(0, -1).reshape(x.shape)


@edit(RESULT)
def last_axis_reversed(x):
    return x.flip(-1)


@edit(RESULT)
def first_axis_reversed(x):
    return x.flip(0)


@edit(RESULT)
def rolled(x):
    return torch.cat([x[..., 1:, :], x[..., :1, :]], -2)


@edit(RESULT)
def first_row_for_all(x):
    return x[:1].expand_as(x)


@edit(RESULT)
def first_column_for_all(x):
    return x[..., :1].expand_as(x)


@edit(RESULT)
def shifted(x):
    return x + 0.25


@edit(RESULT)
def scaled_by_position(x):
    return x * (1 + torch.arange(x.shape[-1]) / 8).to(x.dtype)


@edit(RESULT)
def clamped(x):
    return x.clamp(max=0.25)


@edit("add")
def subtracted(a, b):
    return a - b


@edit("add")
def with_alpha(a, b):
    return torch.add(a, b, alpha=3)


@edit("mul")
def added(a, b):
    return a + b


@edit("truediv", "div")
def multiplied(a, b):
    return a * b


@edit("square", "pow")
def magnitude(x, exponent=2):
    return x.abs()


@edit("sum", "mean")
def largest(x, dim, keepdim=False):
    return x.amax(dim, keepdim)


@edit("sum", "mean")
def over_all_axes(x, dim, keepdim=False):
    return x.mean().expand_as(x.sum(dim, keepdim))


@edit("sum", "mean")
def without_the_first(x, dim, keepdim=False):
    return x.narrow(dim, 1, x.shape[dim] - 1).sum(dim, keepdim)


@edit("softmax")
def softmax_over_the_axis_before(x, dim):
    return x.softmax((dim - 1) % x.dim())


@edit("softmax")
def softmax_over_two_axes(x, dim):
    return x.flatten(-2).softmax(-1).reshape(x.shape)


@edit("repeat_interleave")
def tiled(x, repeats, dim):
    return torch.cat([x] * repeats, dim)


@edit("matmul", "bmm")
def operands_swapped(a, b):
    return b @ a


@edit("einsum")
def last_letters_swapped(equation, a, b):
    left, right, result = equation.replace("->", ",").split(",")
    return torch.einsum(f"{left},{right[:-2]}{right[-1]}{right[-2]}->{result}", a, b)


# In-place writes to a tensor that is computed already.


def write_all(x):
    x.mul_(0.5) if x.is_floating_point() else x.clamp_(max=3)


def write_a_slice(x):
    x[..., 0] = 1


def write_through_a_view(x):
    x.transpose(0, -1)[-1].fill_(1)


def write_by_out(x):
    torch.abs(x, out=x)


def write_by_flag(x):
    F.relu(x, True)


WRITES = [write_all, write_a_slice, write_through_a_view, write_by_out, write_by_flag]


# Casts that leave the dtype as it was.


def through_bfloat16(x):
    return x.bfloat16().to(x.dtype)


def through_float16(x):
    return x.to(torch.float16).type_as(x)


def through_float64(x):
    return x.double().to(x.dtype)


def through_an_integer(x):
    return x.int().to(x.dtype)


CASTS = [through_bfloat16, through_float16, through_float64, through_an_integer]


# What a training loop logs, or adds to its loss.


def detached_maximum(x):
    return x.detach().amax(-1)


def logsumexp(x):
    return x.logsumexp(-1)


def mean_square(x):
    return x.square().mean(-1)


def sum_without_a_gradient(x):
    with torch.no_grad():
        return x.sum(-1)


STATISTICS = [detached_maximum, logsumexp, mean_square, sum_without_a_gradient]
