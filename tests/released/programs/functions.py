"""Calls each of the ops, with its arguments by name: on the reference, and on the kernels."""

import torch

from fusion_backend import ops, testing

x, w = torch.randn(3, 2, 16), torch.randn(2, 5, 16)
fn, scale, base = torch.randn(8, 32) / 8, torch.rand(3), torch.randn(8)
k, v = torch.randint(-127, 128, (2, 3, 8, 1, 16), dtype=torch.int8)
ks, vs = torch.rand(2, 3, 8, 1) / 127


def everything():
    post, comb, mixed = ops.mhc_pre_big_fuse(
        residual=x, fn=fn, mhc_scale=scale, mhc_base=base, rms_eps=1e-6, mhc_pre_eps=1e-6, mhc_sinkhorn_eps=1e-6,
        mhc_post_mult_value=2.0, sinkhorn_repeat=2, n_splits=None,
    )  # fmt: skip
    return [
        ops.mhc_post(layer_output=mixed, residual=x, post_mix=post, comb_mix=comb),
        ops.attention(q=x, k=k, v=v, ks=ks, vs=vs, used=torch.tensor([8, 3, 0]), parts=2, scale=0.5),
        ops.einsum(expr="bhr,hdr->bhd", a=x, b=w, d=torch.empty(3, 2, 5), c=torch.ones(5)),
        ops.matmul_persistent(a=x, b=w[0].T, bias=base[:5]),
        ops.log_softmax(x=x, dim=1),
        ops.mean_dim(x=x, dim=(0, 2), keepdim=True, dtype=torch.float32),
    ]


with testing.interpret(), testing.record_launches() as launched:
    results = everything()
assert len(launched) >= 7
torch.testing.assert_close(results, everything(), rtol=1e-4, atol=1e-4)
plain = [
    torch.einsum("bhr,hdr->bhd", x, w) + 1,
    x @ w[0].T + base[:5],
    x.log_softmax(1),
    x.mean((0, 2), True),
]
torch.testing.assert_close(results[2:], plain, rtol=1e-4, atol=1e-4)
