"""Writes one function as LLVM's text, and turns it into machine code. Addresses are plain integers."""

import contextlib
import functools
import itertools
import operator
import struct
from collections.abc import Iterable, Iterator
from typing import NoReturn

import llvmlite.binding as llvm

Ref = str | int | float
"""Is the name of a register, or a number that is known while compiling."""

RAISES = "raises an exception, or has a case that only Python can deal with"

# A loop of unknown length is usually short, and making variants of it would triple the time to compile.
_PLAIN_LOOP = """
!0 = distinct !{!0, !1, !2, !3}
!1 = !{!"llvm.loop.unroll.disable"}
!2 = !{!"llvm.loop.vectorize.width", i32 1}
!3 = !{!"llvm.loop.interleave.count", i32 1}
"""
_COMPARISONS = {"eq": operator.eq, "ne": operator.ne, "slt": operator.lt, "sle": operator.le}


class PathEnded(Exception):
    """Is raised when the code being written has jumped away, so that nothing can follow it."""


class Code:
    """Collects the instructions of a function of integers, which returns an integer."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._allocations: list[str] = []
        self._declarations: dict[str, str] = {}
        self._labels: list[str] = []
        self._numbers = itertools.count()

    def emit(self, instruction: str) -> str:
        """Adds an instruction, and returns the register of its result."""
        self.lines.append(f"{(register := f'%r{next(self._numbers)}')} = {instruction}")
        return register

    def binary(self, operation: str, kind: str, a: Ref, b: Ref) -> str:
        return self.emit(f"{operation} {kind} {literal(kind, a)}, {literal(kind, b)}")

    def cast(self, operation: str, kind: str, value: Ref, to: str) -> str:
        return self.emit(f"{operation} {kind} {literal(kind, value)} to {to}")

    def call(self, result: str, function: Ref, *arguments: Ref | tuple[str, Ref], options: str = "") -> str:
        """Calls a function by its address, or by `@name`. An argument that is given no type is an `i64`."""
        typed = [x if isinstance(x, tuple) else ("i64", x) for x in arguments]
        kinds = ", ".join(kind for kind, _ in typed)
        if str(function).startswith("@"):
            self._declarations[str(function)] = f"declare {result} {function}({kinds})"
        else:
            function = self.cast("inttoptr", "i64", function, f"{result} ({kinds})*")
        text = f"call {result} {function}({', '.join(f'{k} {literal(k, x)}' for k, x in typed)}) {options}"
        if result != "void":
            return self.emit(text)
        self.lines.append(text)
        return ""

    def add(self, a: Ref, b: Ref) -> Ref:
        if not isinstance(a, str) and not isinstance(b, str):
            return a + b
        return a if b == 0 else b if a == 0 else self.binary("add", "i64", a, b)

    def subtract(self, a: Ref, b: Ref) -> Ref:
        return self.binary("sub", "i64", a, b) if isinstance(b, str) else self.add(a, -b)

    def multiply(self, a: Ref, b: Ref) -> Ref:
        if not isinstance(a, str) and not isinstance(b, str):
            return a * b
        return 0 if 0 in (a, b) else a if b == 1 else b if a == 1 else self.binary("mul", "i64", a, b)

    def divide(self, a: Ref, b: Ref) -> Ref:
        """Divides numbers that are not negative, and rounds down."""
        if not isinstance(a, str) and not isinstance(b, str):
            return a // b
        return a if b == 1 else self.binary("sdiv", "i64", a, b)

    def product(self, factors: Iterable[Ref]) -> Ref:
        return functools.reduce(self.multiply, [1, *factors])

    def clamp(self, value: Ref, low: Ref, high: Ref) -> Ref:
        value = self.choose(self.compare("slt", value, low), low, value)
        return self.choose(self.compare("slt", high, value), high, value)

    def compare(self, relation: str, a: Ref, b: Ref, kind: str = "i64") -> Ref:
        if a == b or not (isinstance(a, str) or isinstance(b, str)):
            return bool(_COMPARISONS[relation](a, b))
        return self.binary(f"icmp {relation}", kind, a, b)

    def choose(self, condition: Ref, a: Ref, b: Ref, kind: str = "i64") -> Ref:
        if not isinstance(condition, str):
            return a if condition else b
        return self.emit(f"select i1 {condition}, {kind} {literal(kind, a)}, {kind} {literal(kind, b)}")

    def both(self, a: Ref, b: Ref) -> Ref:
        return self.choose(a, b, False, "i1")

    def either(self, a: Ref, b: Ref) -> Ref:
        return self.choose(a, True, b, "i1")

    def negate(self, condition: Ref) -> Ref:
        return self.choose(condition, False, True, "i1")

    def _pointer(self, address: Ref, kind: str, offset: Ref) -> str:
        """LLVM vectorises a loop only if what changes in it is the `offset`."""
        if offset == 0:
            return self.cast("inttoptr", "i64", address, f"{kind}*")
        moved = self.emit(f"getelementptr i8, i8* {self._pointer(address, 'i8', 0)}, i64 {offset}")
        return self.cast("bitcast", "i8*", moved, f"{kind}*")

    def load(self, address: Ref, kind: str = "i64", offset: Ref = 0) -> str:
        return self.emit(f"load {kind}, {kind}* {self._pointer(address, kind, offset)}, align 1")

    def store(self, address: Ref, value: Ref, kind: str = "i64", offset: Ref = 0) -> None:
        pointer = self._pointer(address, kind, offset)
        self.lines.append(f"store {kind} {literal(kind, value)}, {kind}* {pointer}, align 1")

    def reserve(self, kind: str) -> str:
        """Returns a pointer to room on the stack."""
        self._allocations.append(f"{(register := f'%r{next(self._numbers)}')} = alloca {kind}")
        return register

    def words(self, *values: Ref) -> str:
        """Returns the address of an array of these integers, which lasts until this code runs again."""
        kind = f"[{len(values)} x i64]"
        address = self.cast("ptrtoint", f"{kind}*", self.reserve(kind), "i64")
        for index, value in enumerate(values):
            self.store(self.add(address, 8 * index), value)
        return address

    def copy_bytes(self, target: Ref, source: Ref, count: Ref) -> None:
        pointers = [("i8*", self.cast("inttoptr", "i64", x, "i8*")) for x in (target, source)]
        self.call("void", "@llvm.memcpy.p0i8.p0i8.i64", *pointers, count, ("i1", False))

    def new_label(self) -> str:
        self._labels.append(label := f"b{next(self._numbers)}")
        return label

    def place(self, label: str) -> None:
        self.lines.append(f"{label}:")

    def jump(self, label: str) -> None:
        self.lines.append(f"br label %{label}")

    def jump_unless(self, condition: Ref, label: str) -> None:
        following = self.new_label()
        self.lines += [
            f"br i1 {literal('i1', condition)}, label %{following}, label %{label}",
            f"{following}:",
        ]

    def finish(self, result: Ref) -> None:
        self.lines.append(f"ret i64 {result}")

    def give_up(self, reason: str) -> None:
        """Ends the current block by returning a positive number."""
        self.finish(1)

    def leave(self, reason: str) -> NoReturn:
        """Gives up wherever the code gets here. `reason` ends a sentence whose subject is the user's line."""
        self.give_up(reason)
        raise PathEnded

    def require(self, condition: Ref, reason: str = RAISES) -> None:
        """Gives up unless the condition holds."""
        if not isinstance(condition, str):
            return None if condition else self.leave(reason)
        passed, failed = self.new_label(), self.new_label()
        self.lines += [f"br i1 {condition}, label %{passed}, label %{failed}", f"{failed}:"]
        self.give_up(reason)
        return self.place(passed)

    @contextlib.contextmanager
    def only_if(self, condition: Ref) -> Iterator[None]:
        self.jump_unless(condition, after := self.new_label())
        yield
        self.jump(after)
        self.place(after)

    @contextlib.contextmanager
    def counting(self, count: Ref) -> Iterator[Ref]:
        """Repeats the block's code for each index below `count`. The block must assign no variables."""
        if count == 1:
            yield 0
            return
        counter, top, after = Cell(self, "i64", 0), self.new_label(), self.new_label()
        self.jump(top)
        self.place(top)
        self.jump_unless(self.compare("slt", index := counter.get(), count), after)
        yield index
        counter.set(self.add(index, 1))
        self.lines.append(f"br label %{top}" + ", !llvm.loop !0" * isinstance(count, str))
        self.place(after)

    def text(self, *parameters: str) -> str:
        """Returns the module. A jump to code that was never written, since its path ended, gives up."""
        placed = {line[:-1] for line in self.lines if line.endswith(":")}
        unplaced = [f"{label}: ret i64 1" for label in self._labels if label not in placed]
        head = f"define i64 @main({', '.join(f'i64 {name}' for name in parameters)}) {{"
        return "\n".join(
            [*self._declarations.values(), head, *self._allocations, *self.lines, *unplaced, "}", _PLAIN_LOOP]
        )


class Cell:
    """Is a variable of the machine code, which LLVM turns into registers."""

    def __init__(self, code: Code, kind: str, value: Ref | None = None) -> None:
        self._code, self._kind, self._pointer = code, kind, code.reserve(kind)
        if value is not None:
            self.set(value)

    def set(self, value: Ref) -> None:
        self._code.lines.append(
            f"store {self._kind} {literal(self._kind, value)}, {self._kind}* {self._pointer}"
        )

    def get(self) -> str:
        return self._code.emit(f"load {self._kind}, {self._kind}* {self._pointer}")


def literal(kind: str, value: Ref) -> str:
    if isinstance(value, str):
        return value
    if kind in ("float", "double"):
        return f"0x{struct.pack('>d', value).hex()}"
    return str(bool(value)).lower() if kind == "i1" else str(int(value))


@functools.lru_cache(32)
def machine_code(text: str, level: int = 2) -> tuple[int, llvm.ExecutionEngine]:
    """Returns the address of a module's function, and the object that must live for as long as it is used."""
    features, target = _cpu_features(), llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(llvm.get_host_cpu_name(), features, opt=level, jit=True)
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    if level:
        builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(level))
        builder.getModulePassManager().run(module, builder)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine.get_function_address("main"), engine


@functools.cache
def _cpu_features() -> str:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_features().flatten()
