"""Blocks drawn at random across the families' spellings, layouts, dtypes and sizes. None may lose to Inductor.

No kernel is tuned on these. A case is named `sweep/<seed>/<number>/<what was drawn>`.
"""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator

from tools.cases import Case
from tools.cases.sweep import attention, products, rows

SEEDS = (0, 1)
# How many blocks of each kind a seed draws.
KINDS = {
    attention.prefill: 9,
    attention.decode: 7,
    attention.latent: 2,
    products.contraction: 7,
    products.quantised_linear: 7,
    rows.pre_step: 3,
    rows.post_step: 3,
    rows.head: 2,
}


def cases(seeds: Iterable[int] = SEEDS) -> Iterator[Case]:
    kinds = [kind for kind, count in KINDS.items() for _ in range(count)]
    for seed in seeds:
        for number, kind in enumerate(kinds):
            yield kind(random.Random(f"{seed}/{number}")).as_case(f"sweep/{seed}/{number}")
