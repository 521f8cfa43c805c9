"""The C++ of one kernel: its arguments, the checks on them, and its sweep."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import sympy

from inductor_safe.build.library import Source
from inductor_safe.build.templates import filled
from inductor_safe.engines.native.codegen.frame import Frame
from inductor_safe.engines.native.codegen.sweep_writer import sweep_lines
from inductor_safe.host import environment
from inductor_safe.ir.dtypes import CPP_TYPES, short_name
from inductor_safe.ir.layout import Layout
from inductor_safe.ir.nest import Kernel
from inductor_safe.ir.sizes import Hints

_NAME = "KERNEL_NAME"


@dataclass(frozen=True)
class KernelSource(Source):
    # The call is `kernel(*inputs, *outputs, *numbers)`.
    numbers: tuple[sympy.Expr, ...]


def generate(
    kernel: Kernel, hints: Hints, most_on_one_thread: int, producer: sympy.Symbol | None = None
) -> KernelSource:
    """With a `producer`, a tuned call may run the kernel, on each piece of its result."""
    writer = _Writer(kernel, hints)
    writer.frame.producer = "" if producer is None else writer.frame.value(producer)
    text = "\n".join(writer.lines(most_on_one_thread)) + "\n"
    name = f"kernel_{hashlib.sha256(text.encode()).hexdigest()[:10]}"
    frame = writer.frame
    return KernelSource(name, text.replace(_NAME, name), (*frame.routines,), (*frame.numbers,))


class _Writer:
    def __init__(self, kernel: Kernel, hints: Hints) -> None:
        self.kernel, self.domain, self.frame = kernel, kernel.domain, Frame(kernel, hints)

    def lines(self, most_on_one_thread: int) -> list[str]:
        frame, kernel = self.frame, self.kernel
        sweep = sweep_lines(kernel, frame)
        tensors = [*self._inputs(), *self._outputs(), *self._overlap_checks()]
        elements = frame.size(self.domain.elements)
        first_number = len(kernel.inputs) + len(kernel.outputs)
        numbers = [
            f"const double {name} = PyFloat_AsDouble(arguments[{k}]);"
            if number.is_integer is False
            else f"const int64_t {name} = PyLong_AsLongLong(arguments[{k}]);"
            for k, (number, name) in enumerate(frame.numbers.items(), first_number)
        ]
        numbers += ["if (!numbers_fit()) return false;"] if numbers else []
        numbers += [f"if (!is_addressable({name})) return false;" for name in frame.in_addresses]
        return filled(
            "runtime/kernel",
            name=_NAME,
            numbers=numbers,
            tensors=tensors,
            elements=elements,
            sweep=sweep,
            most_on_one_thread=str(most_on_one_thread),
        )

    def _inputs(self) -> Iterator[str]:
        written = {store.buffer for store in self.kernel.stores}
        for k, (name, layout) in enumerate(self.kernel.inputs.items()):
            pairs = zip(layout.sizes, layout.strides, strict=True)
            traced = ", ".join(self.frame.size(number) for pair in pairs for number in pair)
            data = f"data_if(arguments[{k}], {_dtype_code(layout)}, {{{traced}}})"
            yield from self._pointer(name, layout, data, "" if name in written else "const ")

    def _outputs(self) -> Iterator[str]:
        for k, (name, layout) in enumerate(self.kernel.outputs.items(), len(self.kernel.inputs)):
            yield from self._pointer(name, layout, f"data_of(arguments[{k}])", "")

    def _pointer(self, name: str, layout: Layout, data: str, const: str) -> Iterator[str]:
        pointer = self.frame.buffers[name]
        yield f"const auto {pointer} = static_cast<{const}{CPP_TYPES[layout.dtype]}*>({data});"
        yield f"if (!{pointer}) return false;"

    def _overlap_checks(self) -> Iterator[str]:
        def extent(name: str) -> str:
            layout = self.kernel.inputs[name]
            return f"{self.frame.buffers[name]}, {self.frame.size(layout.span)}"

        for store in self.kernel.stores:
            for other in self.kernel.inputs if store.in_place else ():
                if other != store.buffer:
                    yield f"if (!apart({extent(store.buffer)}, {extent(other)})) return false;"


def _dtype_code(layout: Layout) -> int:
    return getattr(environment.libtorch(), f"aoti_torch_dtype_{short_name(layout.dtype)}")()
