"""For tests that change a constant which plans read."""

import contextlib

from fusion_backend.codegen import op, shortcut


@contextlib.contextmanager
def replanned():
    """No plan made before is used inside, and none made inside is used afterwards."""
    _forget()
    try:
        yield
    finally:
        _forget()


def _forget():
    shortcut.forget()
    op._prepared.cache_clear()
    op._launches.cache_clear()
