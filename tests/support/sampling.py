"""Which cases of a long table the default run takes."""

import hashlib


def sampled(names, count, seed):
    """`count` of `names`, the same in every process. Adding a name displaces at most one of them."""
    return sorted(names, key=lambda name: hashlib.sha256(f"{seed} {name}".encode()).digest())[:count]
