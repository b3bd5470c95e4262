"""Makes a rendered kernel easier to read. Nothing here changes what it computes."""

from __future__ import annotations

import re
import textwrap

_WIDTH = 130
_CALL = re.compile(r"( *)((?:\w+ = )?tl\.(?:load|store)\()(.*?)(\)(?:\.to\(tl\.\w+\))*)")


def tidied(body: str) -> str:
    return "\n".join(_wrapped(line) for line in body.splitlines() if not _is_unused_zero(line, body))


def _is_unused_zero(line: str, body: str) -> bool:
    found = re.fullmatch(r" *(\w+) = 0", line)
    return found is not None and len(re.findall(rf"\b{found[1]}\b", re.sub("#.*", "", body))) == 1


def _wrapped(line: str) -> str:
    """A long load or store with its address on a line of its own."""
    if len(line) <= _WIDTH or "#" in line or not (found := _CALL.fullmatch(line)):
        return line
    indent, call, arguments, end = found.groups()
    depth, cut = 0, None
    for at, character in enumerate(arguments):
        depth += (character in "([") - (character in ")]")
        if depth < 0:  # The line goes on after the call.
            return line
        cut = at + 1 if cut is None and character == "," and depth == 0 else cut
    parts = [arguments[:cut], arguments[cut:].strip()] if cut else [arguments]
    inner = textwrap.indent("\n".join(parts), indent + "    ")
    return f"{indent}{call}\n{inner}\n{indent}{end}"
