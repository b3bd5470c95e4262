"""A small `nn.Module` with hyper-connections."""

from torch import nn

from tests.support.mhc.post import post_step
from tests.support.mhc.spellings import LOGITS, block, mhc_inputs, sinkhorn

pre_step = block(LOGITS["norm_first"], lambda logits: sinkhorn(logits, 2))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.scale, self.base = map(nn.Parameter, mhc_inputs(1, hidden=8)[1:])
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        post, comb, mixed = pre_step(x, self.w, self.scale, self.base)
        return post_step(self.linear(mixed), x, post, comb)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Layer(), Layer()])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x
