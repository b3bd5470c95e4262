"""Makes Inductor's module check that an input is as aligned as our kernels were compiled for.

Inductor checks its other inputs, but takes a parameter or a buffer to stay where it first saw it. One can move, as
into a flat buffer, and a graph can serve several layers.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from torch._inductor import ir
from torch._inductor.virtualized import V

from fusion_backend.ir.index import Expr


def start(tensor: Any) -> Expr | None:
    """A tensor's offset in bytes into a buffer that is taken to be aligned; None for another buffer."""
    if not ir.is_storage_and_layout(tensor) or tensor.get_name() in V.graph.unaligned_buffers:
        return None
    return tensor.get_layout().offset * tensor.get_dtype().itemsize


def ensured(tensor: Any) -> Any:
    """`tensor`, in a buffer that is aligned at run time if `start` takes it to be."""
    if start(tensor) is None:
        return tensor
    storage, layout = ir.as_storage_and_layout(tensor, freeze=True)
    if not isinstance(storage.data, ir.InputBuffer):
        return tensor
    return ir.TensorBox(ir.ReinterpretView(data=ir.StorageBox(_Aligned(storage.data)), layout=layout))


class _Aligned(ir.ExternKernel):
    """An input of the graph if it begins at a multiple of 16 bytes, and otherwise a copy that does."""

    def __init__(self, given: Any) -> None:
        layout = ir.FixedLayout(given.get_device(), given.get_dtype(), given.get_size(), given.get_stride())
        super().__init__(None, layout, [given], ())
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)

    def get_inputs_that_alias_output(self) -> Sequence[str]:
        return [self.input_name(0)]

    def codegen(self, wrapper: Any) -> None:
        name, given = self.get_name(), self.input_name(0)
        if V.graph.cpp_wrapper:
            # The C++ wrapper overlaps no launches, so its copy is complete before the next kernel starts.
            is_off = f"reinterpret_cast<std::uintptr_t>({given}.data_ptr()) % 16"
            make = f"({is_off} ? aoti_torch_clone_preserve_strides : aoti_torch_new_tensor_handle)"
            wrapper.writeline(f"AtenTensorHandle {name}_handle;")
            wrapper.writeline(f"AOTI_TORCH_ERROR_CODE_CHECK({make}({given}, &{name}_handle));")
            wrapper.writeline(f"RAIIAtenTensorHandle {name}({name}_handle);")
        else:
            # Torch 2.14 copies a misaligned input just before its first reader, with no kernel after the copy.
            if theirs := re.fullmatch(rf"{given} = copy_if_misaligned\((\w+)\)", str(wrapper.lines[-1])):
                wrapper.lines[-1] = f"{given} = {_aligned(theirs[1])}"
            wrapper.writeline(f"{name} = {_aligned(given)}")


def _aligned(name: str) -> str:
    """A kernel may load a weight before it waits for the one before it. So a small kernel follows the copy."""
    copy = f"(torch._inductor.utils.clone_preserve_strides({name}), {name}.new_ones(1))[0]"
    return f"{copy} if {name}.data_ptr() % 16 else {name}"
