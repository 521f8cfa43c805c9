"""The C++ of one stage's loop over a block."""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch

from inductor_safe.engines.native.codegen.addresses import SHORTEST_RUN, Addresses
from inductor_safe.engines.native.codegen.frame import BOUNDS, Frame, indented, lane_type
from inductor_safe.engines.native.codegen.packing import Packing, cast_of_bytes, packing_of
from inductor_safe.engines.native.codegen.stages import Stage
from inductor_safe.engines.spelling import SHUFFLED_STEPS, cast, literal
from inductor_safe.ir.expr import (
    Apply,
    Cast,
    Checked,
    Choose,
    ColumnSum,
    Constant,
    Expr,
    IndexValue,
    Load,
    Parameter,
    Spread,
    walk,
)
from inductor_safe.ir.index import POSITION, Index, InTail
from inductor_safe.ir.nest import Level, LoopKind, Store
from inductor_safe.ir.sizes import hint


@dataclass
class _Scope:
    """A stretch of the loop's body: the whole of it, or one side of a choice."""

    lines: list[str]
    values: collections.ChainMap[Expr, str]
    is_branch: bool = False
    lane_guards: tuple[str, ...] = ()
    is_rare: bool = False  # so its types need not fit a register

    def branch(self, lane_guard: str | None = None, *, is_rare: bool = False) -> _Scope:
        guards = (*self.lane_guards, lane_guard) if lane_guard else self.lane_guards
        return _Scope([], self.values.new_child(), True, guards, is_rare or self.is_rare)


class Loop:
    def __init__(self, frame: Frame, stage: Stage, in_scratch: Collection[Expr]) -> None:
        self.frame, self.stage, self.in_scratch = frame, stage, in_scratch
        self.head: list[str] = []
        domain = frame.kernel.domain
        has_rows = domain.sweep == LoopKind.ROWS and stage.level == Level.ELEMENT
        is_long = has_rows and hint(domain.length, frame.hints) >= SHORTEST_RUN
        self.addresses = Addresses(frame, self.head, domain.length if is_long else None)
        self.body = _Scope([], collections.ChainMap())
        self.tail_flags: dict[str, None] = {}
        self.uniform: set[Expr] = set()
        self.packing = packing_of(stage, in_scratch, self.addresses)
        self.on_bytes = self.packing == Packing.BYTES
        self.widest = "uint8_t" if self.on_bytes else "float"
        self._count = 0

    def lines(self) -> list[str]:
        stage, body = self.stage, self.body
        for check in stage.checks:
            self._value(check, body)
        for expr in stage.spills:
            if expr in self.in_scratch:
                continue
            body.lines.append(f"write_vector({self._in_slot(expr)}, {self._value(expr, body)});")
        overwrites = [store for store in stage.stores if store.in_place]
        for store in overwrites:  # every load comes before the first of these
            self._value(self._to_store(store), body)
        for store in sorted(stage.stores, key=lambda store: store.in_place):
            if isinstance(store.value, ColumnSum):
                self._column_sum(store.buffer, store.value)
            else:
                self._store(store)
        begin, end = BOUNDS[stage.level]
        in_tail = " || ".join(self.tail_flags) or "false"
        has_column_sum = any(isinstance(store.value, ColumnSum) for store in stage.stores)
        once = "true" if overwrites or has_column_sum else "false"
        step = "paired_lanes" if self.packing == Packing.PAIRS else "L"
        each_vector = f"each_vector<{step}, {once}>"
        opening = [f"for (int64_t p = {begin}, run; p < {end}; p += run) {{", f"  run = {end} - p;"]
        if self.addresses.uses_row:  # in this shape the compiler sees how long a row's run is
            opening = [
                "for (int64_t done = 0, run; done < length; done += run) {",
                "  const int64_t p = row * length + done;",
                "  run = length - done;",
            ]
        lines = [
            *opening,
            f"  constexpr int L = lanes_for<{self.widest}>;",
            *indented(self.head),
            f"  {each_vector}(run, {in_tail}, [&](int64_t i, auto count) SAFE_LAMBDA {{",
            *indented(indented(body.lines)),
            "  });",
            "}",
        ]
        if not self.addresses.uses_row:
            return lines
        return [
            "for (int64_t row = first_result; row < last_result; ++row) {",
            *indented(lines),
            "}",
        ]

    def _in_slot(self, expr: Expr) -> str:
        level = self.stage.level
        return f"{self.frame.slot(level, expr)} + (p - {BOUNDS[level][0]}) + i"

    def _in_stream(self, buffer: str, address: str) -> str:
        return f"fetching_ahead({address})" if buffer in self.frame.streams else address

    def _column_sum(self, buffer: str, column_sum: ColumnSum) -> None:
        column = POSITION % self.frame.kernel.domain.length
        assert not self.addresses.is_by_lane(column), "two lanes would add to one sum"
        factors = ", ".join(self._value(arg, self.body) for arg in column_sum.args)
        if column_sum.dtype.itemsize == 8:
            self.widest = "double"
        sums = f"sums_{self.frame.buffers[buffer]} + {self.addresses.at_start(column)} + i"
        self.body.lines.append(
            f"add_to_columns<{str(column_sum.fused).lower()}>({sums}, count, {factors});"
        )

    def _to_store(self, store: Store) -> Expr:
        """A store of float16 rounds by itself."""
        value = store.value
        if (
            isinstance(value, Cast)
            and value.dtype == torch.float16
            and value not in self.in_scratch
        ):
            return value.args[0] if value.args[0].dtype == torch.float32 else value
        return value

    def _store(self, store: Store) -> None:
        value, buffer = (
            self._value(self._to_store(store), self.body),
            self.frame.buffers[store.buffer],
        )
        if store.value.dtype.itemsize == 8:
            self.widest = "double"
        index, addresses = store.index, self.addresses
        if index.step in (0, 1) and not addresses.is_by_lane(index):
            address = self._in_stream(buffer, f"{buffer} + {addresses.at_start(index)} + i")
            line = f"store{self.packing.value}({address}, {value}, count);"
        elif index.step in SHUFFLED_STEPS and index.step > 0 and not addresses.is_by_lane(index):
            address = f"{buffer} + {addresses.at_start(index)} + i * {index.step}"
            line = f"store_every<{index.step}>({address}, {value}, count);"
        else:
            line = f"scatter({buffer}, {_per_lane(addresses.at_lane(index))}, {value}, count);"
        self.body.lines.append(line)

    def _value(self, root: Expr, scope: _Scope) -> str:
        def operands(expr: Expr) -> Sequence[Expr]:
            is_given = expr in scope.values or expr in self.in_scratch or isinstance(expr, Spread)
            return () if is_given else expr.certain_args

        for expr in walk([root], operands):
            if expr not in scope.values:
                self._define(expr, scope)
        return scope.values[root]

    def _define(self, expr: Expr, scope: _Scope) -> None:
        is_number = isinstance(expr, (Constant, Parameter)) and expr not in self.in_scratch
        hoisted = is_number or (not scope.is_branch and self._is_uniform(expr))
        if hoisted:
            self.uniform.add(expr)
            scope = _Scope(self.head, collections.ChainMap(self.body.values.maps[0]))
        elif expr.dtype.itemsize == 8 and not scope.is_rare:
            self.widest = "double"
        if isinstance(expr, Choose) and expr not in self.in_scratch:
            scope.values[expr] = self._choice(expr, scope)
            return
        text = self._text(expr, scope, hoisted)
        if not text.isidentifier():
            name = self._fresh_name()
            scope.lines.append(f"const auto {name} = {text};")
            text = name
        scope.values[expr] = text

    def _fresh_name(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def _is_uniform(self, expr: Expr) -> bool:
        """Whether the value is the same throughout a run."""
        if expr in self.in_scratch or isinstance(expr, Choose):
            return False
        if isinstance(expr, Spread):
            return not self.frame.in_strips and self.addresses.is_uniform(self._row())
        if isinstance(expr, (Load, IndexValue)) and not self.addresses.is_uniform(expr.index):
            return False
        if isinstance(expr, Apply) and "count" in expr.template:
            return False
        return all(arg in self.uniform for arg in expr.args)

    def _row(self) -> Index:
        return self.frame.kernel.domain.result_of_element

    def _text(self, expr: Expr, scope: _Scope, hoisted: bool) -> str:
        lane = lane_type(expr)
        if expr in self.in_scratch:
            return f"read_vector<Vec<{lane}, L>>({self._in_slot(expr)})"
        if isinstance(expr, Spread) and self.frame.in_strips:
            per_column = self.frame.slot(Level.RESULT, expr.args[0])
            return f"read_vector<Vec<{lane}, L>>({per_column} + (p - begin) + i)"
        if isinstance(expr, Spread):
            per_row = f"({self.frame.slot(Level.RESULT, expr.args[0])} - first_result)"
            return self._load(per_row, self._row(), [], ())
        args = [scope.values[arg] for arg in expr.args]
        if isinstance(expr, Constant):
            number = literal(expr)
            return f"splat<L>({f'uint8_t({number})' if self.on_bytes else number})"
        if isinstance(expr, Parameter):
            return f"splat<L>({lane}({self.frame.value(expr.value)}))"
        if isinstance(expr, IndexValue):
            return self._index_value(expr)
        if isinstance(expr, Load):
            lookups = [
                (arg in self.uniform, name, self.frame.size(stride))
                for arg, name, stride in zip(expr.args, args, expr.strides, strict=True)
            ]
            buffer = self.frame.buffers[expr.buffer]
            return self._load(buffer, expr.index, lookups, scope.lane_guards)
        if isinstance(expr, Cast):
            template = cast_of_bytes(expr) if self.on_bytes else cast(expr, "{}")
            return self._computed(template, args, hoisted)
        if isinstance(expr, Checked):
            scope.lines.append(f"declined |= any_lane(~{args[0]}{'' if hoisted else ', count'});")
            return args[0]
        assert isinstance(expr, Apply), f"no C++ for {type(expr).__name__}"
        return self._computed(expr.template, args, hoisted)

    def _computed(self, template: str, args: Sequence[str], hoisted: bool) -> str:
        if self.packing != Packing.PAIRS or hoisted or template == "{}":
            return template.format(*args)
        names = [f"x{k}" for k in range(len(args))]
        parameters = ", ".join(f"auto {name}" for name in names)
        step = f"[]({parameters}) SAFE_LAMBDA {{ return {template.format(*names)}; }}"
        return f"on_pairs({step}, {', '.join(args)})"

    def _index_value(self, expr: IndexValue) -> str:
        addresses, index, lane = self.addresses, expr.index, lane_type(expr)
        if addresses.is_by_lane(index):
            return f"from_lanes<Vec<{lane}, L>>({_per_lane(addresses.at_lane(index))})"
        first = f"splat<L>({lane}({addresses.at_start(index)}))"
        if index.step == 0:
            return first
        step = f"{lane}({self.frame.size(index.step)})"
        return f"{first} + {lane}(i) * {step} + iota<Vec<{lane}, L>>() * {step}"

    def _load(
        self,
        buffer: str,
        index: Index,
        lookups: Sequence[tuple[bool, str, str]],
        lane_guards: Sequence[str],
    ) -> str:
        addresses = self.addresses
        looked_up = "".join(f" + {v}[{0 if same else 'lane'}] * {k}" for same, v, k in lookups)
        is_regular = not addresses.is_by_lane(index) and all(same for same, _, _ in lookups)
        if is_regular and not lane_guards and index.step in (0, 1):
            start = f"{buffer} + {addresses.at_start(index)}{looked_up}"
            if not index.step:
                return f"broadcast{'_bytes' * self.on_bytes}<L>({start})"
            address = f"{start} + i" if lookups else self._in_stream(buffer, f"{start} + i")
            return f"load{self.packing.value}<L>({address}, count)"
        if is_regular and not lane_guards and index.step in SHUFFLED_STEPS:
            start = f"{buffer} + {addresses.at_start(index)}{looked_up}"
            return f"load_every<{index.step}, L>({start} + i * {index.step}, count)"
        if not (lookups or lane_guards) and (period := addresses.period(index)):
            function = f"load_periodic<{period.length}, {str(period.cycles).lower()}, L>"
            start, counter = map(addresses.at_start, (period.start, period.counter))
            return f"{function}({buffer} + {start}, {counter} + i, count)"
        per_lane = [_per_lane(addresses.at_lane(index) + looked_up)]
        per_lane += [_per_lane(" && ".join(lane_guards))] if lane_guards else []
        return f"gather<L>({buffer}, {', '.join(per_lane)}, count)"

    def _choice(self, expr: Choose, scope: _Scope) -> str:
        of_run, of_lane = self.addresses.condition(expr.condition)
        name = self._fresh_name()
        if of_lane is None:
            scope.lines.append(
                f"Vec<{self.widest if self.on_bytes else lane_type(expr)}, L> {name};"
            )
            test, has_tail = of_run, isinstance(expr.condition, InTail)
            if of_run and has_tail:
                self.tail_flags[of_run] = None
                test = f"!is_full<decltype(count)> && {of_run}"
            for opening, side in zip((f"if ({test}) {{", "} else {"), expr.args, strict=True):
                branch = scope.branch(is_rare=has_tail and side is expr.args[0])
                branch.lines.append(f"{name} = {self._value(side, branch)};")
                scope.lines += [opening, *indented(branch.lines)]
            scope.lines.append("}")
            return name
        test = f"({of_run} && {of_lane})" if of_run else f"({of_lane})"
        sides = []
        for guard, side in zip((test, f"!{test}"), expr.args, strict=True):
            branch = scope.branch(guard)
            sides.append(self._value(side, branch))
            scope.lines += branch.lines
        mask = f"from_lanes<Mask<L>>({_per_lane(f'-int{test}')}, count)"
        scope.lines.append(f"const auto {name} = where({mask}, {', '.join(sides)});")
        return name


def _per_lane(text: str) -> str:
    return f"[&](int lane) SAFE_LAMBDA {{ return {text}; }}"
