"""Runs a script, then prints the report on all that it compiled with this backend."""

from __future__ import annotations

import argparse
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
    sys.argv = [str(given.script), *given.arguments]
    sys.path.insert(0, str(given.script.resolve().parent))
    with listening.collecting(all_threads=True) as report:
        try:
            runpy.run_path(str(given.script), run_name="__main__")
        finally:
            print(report)
            if page:
                page.write_text(report.to_html(), encoding="utf-8")


if __name__ == "__main__":
    main()
