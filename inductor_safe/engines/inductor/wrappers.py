"""Inductor's Python and C++ wrappers, told to use our build."""

from __future__ import annotations

from typing import Any

import sympy

from inductor_safe.build import pages
from inductor_safe.compat.inductor import CppWrapperCpu, PythonWrapperCodegen, V, cexpr_index, ir
from inductor_safe.engines.inductor import build


class PythonWrapper(PythonWrapperCodegen):
    def write_header(self) -> None:
        super().write_header()
        self.imports.writeline(f"from {build.__name__} import ExactCompile as AsyncCompile")
        self.imports.writeline(f"from {pages.__name__} import in_huge_pages")

    def make_buffer_allocation(self, buffer: Any) -> str:
        line = super().make_buffer_allocation(buffer)
        elements = V.graph.sizevars.optimization_hint(buffer.get_numel())
        is_large = elements * buffer.get_dtype().itemsize >= pages.FEWEST_BYTES
        return f"{line}; in_huge_pages({buffer.get_name()})" if is_large else line


class CppWrapper(CppWrapperCpu):
    def write_header(self) -> None:
        super().write_header()
        self.header.writeline('#include "inductor/dispatcher_calls.h"')

    def _generate_end_jit(self, result: Any) -> None:
        stock = type(result)()
        super()._generate_end_jit(stock)
        call = "inductor_entry = "
        ours = f"from {build.__name__} import WrapperCache as CppWrapperCodeCache\n{call}"
        before, _, after = stock.getvalue().rpartition(call)
        result.splice(before + ours + after)

    def boxed_argument(self, value: Any) -> str | None:
        if isinstance(value, ir.IRNode):
            return f"AtenTensorHandle({value.codegen_reference()})"
        return f"int64_t({cexpr_index(value)})" if isinstance(value, sympy.Expr) else None
