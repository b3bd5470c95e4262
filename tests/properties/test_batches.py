"""Under batch invariance, neither the matches nor a sample's bits depend on the batch or on symbolic sizes."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from fusion_backend import explain
from tests.support.properties import blocks
from tests.support.properties.blocks import BLOCKS, Draw, with_seeds
from tests.support.running import INTERPRET

pytestmark = pytest.mark.usefixtures("without_inductor")

OPTIONS = INTERPRET | {"fusion.batch_invariant": True}
SIZES = range(1, 10)
OURS = [block for block in BLOCKS if block is not blocks.users_pattern]  # A user's kernel promises nothing.


@with_seeds(OURS, quick={blocks.gated_vector: 2})
def test_every_batch_size_static_and_dynamic(block, seed):
    draw = Draw(
        block.__name__, seed, dtype=[torch.bfloat16, torch.float16, torch.float32][seed % 3], batch=max(SIZES)
    )
    made = block(draw)
    print(draw)

    def explained(size, dynamic):
        inputs = *(tensor[:size] for tensor in made.samples), *made.shared
        report = explain(made.function, options=OPTIONS, dynamic=dynamic)(*inputs)
        return sorted(match.pattern for match in report.matches), report.output

    patterns, whole = explained(max(SIZES), dynamic=False)
    for size, dynamic in [
        *((size, False) for size in SIZES[:-1]),
        *((s, True) for s in draw.rng.sample(SIZES, 2)),
    ]:
        own, output = explained(size, dynamic)
        assert own == patterns, f"{size=}, {dynamic=}"
        for ours, theirs in zip(tree_leaves(output), tree_leaves(whole), strict=True):
            assert torch.equal(ours, theirs[:size]), f"{size=}, {dynamic=}"
