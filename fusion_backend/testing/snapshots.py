"""Snapshots of generated code, in files beside the tests."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from pathlib import Path

from fusion_backend.codegen.plan import Kernel


def assert_snapshot(kernels: Iterable[Kernel] | str, name: str, folder: Path | None = None) -> None:
    """Compares kernels, or any text, with `snapshots/<name>.txt` beside the calling file.

    With `EXPECTTEST_ACCEPT=1` in the environment it writes the file instead.
    """
    import expecttest

    text = kernels if isinstance(kernels, str) else "\n\n".join(map(_shown, kernels))
    assert text, f"there is nothing to snapshot as {name}: no kernel was generated"
    path = (folder or Path(sys._getframe(1).f_code.co_filename).parent / "snapshots") / f"{name}.txt"
    if expecttest.ACCEPT:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert path.exists(), f"{path} does not exist. Run the test with EXPECTTEST_ACCEPT=1 to write it."
    advice = f"{path} differs. If the change is intended, run the test with EXPECTTEST_ACCEPT=1."
    expecttest.TestCase().assertMultiLineEqualMaybeCppStack(path.read_text(), text, msg=advice)


def _shown(kernel: Kernel) -> str:
    return f"# ---- {kernel.name}: {kernel.num_warps} warps, {kernel.num_stages} stages\n{kernel.source}"
