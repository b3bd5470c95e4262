"""Compiles an mHC block written in plain PyTorch, and shows what became of it."""

from __future__ import annotations

import torch
import torch.nn.functional as F

import fusion_backend
from tools.timers import Replay


class HyperConnection(torch.nn.Module):
    def __init__(self, streams: int, hidden: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(streams * (streams + 2), streams * hidden) * 0.02)
        self.bias = torch.nn.Parameter(torch.randn(streams * (streams + 2)) * 0.1)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        n, flat = x.shape[-2], x.flatten(-2).float()
        logits = F.linear(F.rms_norm(flat, flat.shape[-1:], eps=1e-6), self.weight, self.bias)
        pre, post, comb = logits.split([n, n, n * n], -1)
        comb = comb.unflatten(-1, (n, n)).exp()
        for _ in range(20):
            comb = comb / comb.sum(-1, keepdim=True)
            comb = comb / comb.sum(-2, keepdim=True)
        mixed = (pre.sigmoid().unsqueeze(-1) * x).sum(-2).to(x.dtype)
        return 2 * post.sigmoid(), comb, mixed


@torch.no_grad()
def main() -> None:
    on_gpu = torch.cuda.is_available()
    device, tokens, hidden = ("cuda", 1024, 4096) if on_gpu else ("cpu", 16, 256)
    if not on_gpu:
        print("There is no GPU, so the same kernels run in Triton's interpreter, on a small input.\n")
    torch.manual_seed(0)
    block = HyperConnection(4, hidden).to(device)
    x = torch.randn(tokens, 4, hidden, device=device, dtype=torch.bfloat16)

    report = fusion_backend.explain(block, options={"fusion.interpret": not on_gpu})(x)
    print(report, end="\n\n")
    for name, ours, eager in zip(["post", "comb", "mixed"], report.output, block(x), strict=True):
        error, size = (ours.float() - eager.float()).abs().max(), eager.abs().max()
        print(
            f"{name:5}  {ours.dtype!s:14}  largest difference from eager {error:.1e}, in values up to {size:.1f}"
        )
    if on_gpu:
        sets = [[torch.randn_like(x)] for _ in range(6)]
        times = {
            b: Replay(torch.compile(block, backend=b), sets).microseconds() for b in ("inductor", "fusion")
        }
        print(
            f"\n{tokens} tokens on {torch.cuda.get_device_name()}: Inductor {times['inductor']:.0f} µs, ",
            end="",
        )
        print(f"fusion {times['fusion']:.0f} µs: {times['inductor'] / times['fusion']:.1f} times as fast")


if __name__ == "__main__":
    main()
