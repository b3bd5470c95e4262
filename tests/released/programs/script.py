"""A script that never imports the package, for `python -m fusion_backend`."""

import sys

import torch

a = torch.ones(3, 4, int(sys.argv[2]))
product = torch.compile(torch.einsum, backend="fusion", options={"fusion.interpret": True})
print("total", product("bmk,bnk->mn", a, a + 0)[0, 0].item())
