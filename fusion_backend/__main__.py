"""Runs a script, then prints the report on all that it compiled with this backend."""

from __future__ import annotations

import argparse
import atexit
import contextlib
import runpy
import sys
from pathlib import Path

from fusion_backend import listening


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fusion_backend", description=__doc__)
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the report as a page")
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")
    given = parser.parse_args()
    if not given.script.is_file():
        parser.error(f"there is no script at {given.script}")
    page = given.html and given.html.resolve()  # The script may change the directory.
    if page and not page.parent.is_dir():
        parser.error(f"there is no folder {page.parent} to write {page.name} in")
    own = len(sys.argv) - len(given.arguments)
    own -= sys.argv[own - 1] == "--"  # argparse drops one that follows the script.
    sys.argv = [str(given.script), *sys.argv[own:]]
    sys.path.insert(0, str(given.script.resolve().parent))
    listener = contextlib.ExitStack()
    report = listener.enter_context(listening.collecting(all_threads=True))

    def show() -> None:
        listener.close()
        print(report)
        if page:
            page.write_text(report.to_html(), encoding="utf-8")

    atexit.register(show)  # Python runs it once the script's threads have ended too.
    runpy.run_path(str(given.script), run_name="__main__")


if __name__ == "__main__":
    main()
