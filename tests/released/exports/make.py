"""`python make.py FORMAT.zip` stores programs of the installed fusion-backend, with their results.

Run it once for each new format, on the oldest supported PyTorch. Never make a format's file again.
"""

import io
import sys
import zipfile

import torch
from own_op import Affine, Sign

from fusion_backend import ops
from fusion_backend.codegen.plan import Buffer
from fusion_backend.testing import interpret

# Each function is followed by one that makes its inputs for a size `n`, which is symbolic in the program.


def attention(q, k, v, ks, vs, used):
    one_head = (
        q[:, :1].half(),
        *(t[:, :, :1].to(torch.float8_e4m3fn) for t in (k, v)),
        ks[..., :1],
        vs[..., :1],
    )
    return ops.attention(q, k, v, ks, vs, used, 3, scale=0.013), ops.attention(*one_head, used.long())


def attention_inputs(n):
    k, v = torch.randint(-9, 9, (2, n, 2 * n + 1, 2, 4), dtype=torch.int8)
    used = torch.arange(n, dtype=torch.int32) * 3
    return torch.randn(n, 4, 4) * 9, k.clone(), v.clone(), *(torch.rand(k.shape[:3]) for _ in "kv"), used


def einsum(a, b, c):
    d = torch.ones(a.shape[0], 5, dtype=torch.bfloat16)
    ops.einsum("thk,hnk->tn", a.detach(), b.detach(), d, d)
    return (
        d,
        ops.einsum("t...k,...nk->n...t", a, b, c=c[:, None, None]),
        ops.einsum("thk,hnk->hnt", a[:, :1], b[:1].half(), torch.empty(1, 5, a.shape[0]), c[None, :, None]),
        ops.einsum("tii,ink", a[:, :, :2], b[:1]),
        ops.einsum("thk,thk", a, a),
    )


def einsum_inputs(n):
    return torch.randn(n, 2, 3), torch.randn(2, 5, 3), torch.randn(5)


def matmul_persistent(a, b, bias):
    return ops.matmul_persistent(a, b, bias), ops.matmul_persistent(a[0, 0].half(), b.half())


def matmul_persistent_inputs(n):
    return torch.randn(n, 2, 3), torch.randn(3, 5), torch.randn(5)


def log_softmax(x, long):
    return ops.log_softmax(x, 1), ops.log_softmax(x.bfloat16(), 0), ops.log_softmax(long, -2)[::100]


def log_softmax_inputs(n):
    return torch.randn(n, 3, 2), torch.randn(300, 2, dtype=torch.float16)


def mean_dim(x):
    return ops.mean_dim(x, (0, -1), True, torch.float16), ops.mean_dim(x.half(), None, dtype=torch.float32)


def mean_dim_inputs(n):
    return (torch.randn(n, 3, 2),)


def mhc_pre_big_fuse(residual, fn, scale, base):
    return (
        *ops.mhc_pre_big_fuse(residual, fn, scale, base, 0.3, 0.05, 0.1, 2.5, 3, 2),
        *ops.mhc_pre_big_fuse(
            residual[:, 0].detach(), fn.detach(), scale.detach(), base.detach(), 0, 0, 0, 1, 1
        ),
    )


def mhc_pre_big_fuse_inputs(n):
    return torch.randn(n, 2, 2, 4), torch.randn(8, 8), torch.tensor([0.5, 1, 2]), torch.randn(8)


def mhc_post(y, residual, post, comb):
    return ops.mhc_post(y, residual, post, comb), ops.mhc_post(
        y.half(), residual.half(), post[..., None], comb
    )


def mhc_post_inputs(n):
    return torch.randn(n, 2, 4), torch.randn(n, 2, 3, 4), torch.rand(n, 2, 3), torch.rand(n, 2, 3, 3)


def own(note):
    return lambda x: Affine(x.dtype, (1.5, 2), Sign.MINUS, note)(x.detach())


def own_inputs(n):
    return (torch.randn(n),)


PROGRAMS = {
    "attention": (attention, attention_inputs),
    "einsum": (einsum, einsum_inputs),
    "matmul_persistent": (matmul_persistent, matmul_persistent_inputs),
    "log_softmax": (log_softmax, log_softmax_inputs),
    "mean_dim": (mean_dim, mean_dim_inputs),
    "mhc_pre_big_fuse": (mhc_pre_big_fuse, mhc_pre_big_fuse_inputs),
    "mhc_post": (mhc_post, mhc_post_inputs),
    "own": (own({"width": [3, None]}), own_inputs),
    "own_with_text": (own("two words"), own_inputs),
    "own_with_a_buffer": (own(Buffer("x", (3,), torch.float32)), own_inputs),
}


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return tuple(self.function(*inputs))


def learned(inputs):
    return tuple(tensor.requires_grad_(tensor.dtype == torch.float32) for tensor in inputs)


def exported(name, **kwargs):
    function, make = PROGRAMS[name]
    inputs, others = learned(make(3)), make(4)
    shapes = tuple(
        {dim: torch.export.Dim.DYNAMIC for dim, size in enumerate(tensor.shape) if size != other.shape[dim]}
        for tensor, other in zip(inputs, others, strict=True)
    )
    # With gradients on, version 0.1 stored an `einsum` into `d` that PyTorch itself could not load.
    with interpret(), torch.set_grad_enabled(name != "einsum"):
        return torch.export.export(Calling(function), inputs, dynamic_shapes=(shapes,), **kwargs)


def results(function, inputs):
    """The outputs, and then the gradients of the sum of their sines."""
    outputs = function(*learned(inputs))
    total = sum(output.float().sin().sum() for output in outputs)
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    grads = torch.autograd.grad(total, leaves) if total.requires_grad else ()
    return [tensor.detach().clone() for tensor in (*outputs, *grads)]


def saved(save, value):
    save(value, file := io.BytesIO())
    return file.getvalue()


if __name__ == "__main__":
    torch.manual_seed(0)
    with zipfile.ZipFile(sys.argv[1], "x", zipfile.ZIP_DEFLATED) as archive:
        for name, (_, make) in PROGRAMS.items():
            program, inputs = exported(name), make(5)
            program.example_inputs = None
            for node in program.graph.nodes:
                node.meta.pop("stack_trace", None)  # It names the folders of whoever runs this.
            archive.writestr(f"{name}.pt2", saved(torch.export.save, program))
            with interpret():
                archive.writestr(f"{name}.pt", saved(torch.save, (inputs, results(program.module(), inputs))))
