"""Makes Inductor's module skip a launch whose grid turns out empty.

With symbolic sizes an op has a launch for each tile that some size takes. Without the test, every one of them
would cost each call its time on the host.
"""

from __future__ import annotations

import dataclasses
import operator
from typing import Any

from torch._inductor import ir
from torch._inductor.codegen.wrapper import WrapperLine, pexpr
from torch._inductor.virtualized import V

from fusion_backend._torch import patching


@dataclasses.dataclass
class _Indent(WrapperLine):
    levels: int

    def codegen(self, code: Any) -> None:
        code.do_indent(self.levels)


def skip_if_empty(node: Any, programs: Any) -> None:
    """Puts a lowered launch, and the building of its descriptors, under `if programs:`."""
    if isinstance(programs, int) or programs.is_positive or V.graph.cpp_wrapper:
        return
    descriptors: list[Any] = [
        argument for argument in node.kwargs.values() if isinstance(argument, ir.TMADescriptor)
    ]
    launch = node.codegen

    def codegen(wrapper: Any) -> None:
        wrapper.writeline(f"if {pexpr(V.graph.sizevars.simplify(programs))}:")
        wrapper.writeline(_Indent(1))
        for descriptor in descriptors:
            wrapper.generate_tma_descriptor(descriptor)
        launch(wrapper)
        wrapper.writeline(_Indent(-1))

    patching.replace(node, "codegen", codegen)
    for descriptor in descriptors:  # Its name is deleted later, whether or not the launch ran.
        patching.replace(
            descriptor, "codegen", operator.methodcaller("writeline", f"{descriptor.get_name()} = None")
        )
