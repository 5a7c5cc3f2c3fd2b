"""A small language for kernels: running Python code on `Value`s writes the LLVM IR that computes them.

Python's own `for` and `if` act while the kernel is written. `loop` and `when` act when it runs.
"""

from __future__ import annotations

import contextlib
import copy
import ctypes
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

LANES = 8  # one AVX2 register of floats, or two of NEON

_names = itertools.count()
_module: dict[Any, tuple[str, str]] = {}  # the name and the text of each function
_bodies: list[list[str]] = []  # the lines of the functions that are being emitted


def _operator(integer: str, real: str = "") -> Callable[[Value, Any], Value]:
    def apply(left: Value, right: Any) -> Value:
        left, right = _alike(left, right)
        operation = real if left.kind == "float" else integer
        return _emit("i1" if "cmp" in operation else left.kind, left.lanes, f"{operation} {left}, {right.name}")

    return apply


class Value:
    """A number or a vector. In an operation, Python numbers and single numbers fill the other operand's lanes."""

    def __init__(self, kind: str, lanes: int, name: str) -> None:
        self.kind, self.lanes, self.name = kind, lanes, name

    @property
    def type(self) -> str:
        return self.kind if self.lanes == 1 else f"<{self.lanes} x {self.kind}>"

    def read(self) -> Value:
        return self

    def __str__(self) -> str:
        return f"{self.type} {self.read().name}"

    def __bool__(self) -> bool:
        raise TypeError("This is known only when the kernel runs. Use `when` or `select`.")

    __add__ = __radd__ = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __truediv__ = _operator("", "fdiv")
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")  # of numbers that are not negative
    __and__, __or__ = _operator("and"), _operator("or")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __lt__ = _operator("icmp slt", "fcmp olt")
    __gt__ = _operator("icmp sgt", "fcmp ogt")
    __ge__ = _operator("icmp sge", "fcmp oge")
    equals = _operator("icmp eq", "fcmp oeq")

    def to(self, kind: str) -> Value:
        """Convert. Integers of 8 and 16 bits are unsigned, and wider ones signed."""
        if "float" in (kind, self.kind):
            return self._cast("sitofp" if kind == "float" else "fptosi", kind)
        have, want = int(self.kind[1:]), int(kind[1:])
        return self._cast("trunc" if want < have else "zext" if have < 32 else "sext", kind)

    def view(self, kind: str) -> Value:
        return self._cast("bitcast", kind)

    def _cast(self, operation: str, kind: str) -> Value:
        return _emit(kind, self.lanes, f"{operation} {self} to {Value(kind, self.lanes, '').type}")

    def pick(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """Shuffle: select lanes by index from this vector, followed by `other`."""
        if len(lanes) == 1:
            return _emit(self.kind, 1, f"extractelement {self}, i32 {lanes[0]}")
        order = constant(lanes, "i32")
        return _emit(self.kind, len(lanes), f"shufflevector {self}, {self if other is None else other}, {order}")


class Variable(Value):
    """A value that loops and branches can change."""

    def __init__(self, first: Any, lanes: int = 1) -> None:
        first = spread(first, lanes)
        super().__init__(first.kind, first.lanes, _allocate(first.type, 1))
        self.set(first)

    def read(self) -> Value:
        return _emit(self.kind, self.lanes, f"load {self.type}, ptr {self.name}")

    def set(self, value: Any) -> None:
        _line(f"store {spread(value, self.lanes, self.kind)}, ptr {self.name}")


class Memory:
    """An array of numbers. `memory + n` starts n of them later."""

    def __init__(self, kind: str, name: str) -> None:
        self.kind, self.name = kind, name

    @staticmethod
    def at(address: Value, kind: str) -> Memory:
        return Memory(kind, _emit("ptr", 1, f"inttoptr {address} to ptr").name)

    @staticmethod
    def stack(count: int, kind: str = "float") -> Memory:
        return Memory(kind, _allocate(kind, count))

    @property
    def address(self) -> Value:
        return _emit("i64", 1, f"ptrtoint ptr {self.name} to i64")

    def __add__(self, index: Any) -> Memory:
        moved = _emit("ptr", 1, f"getelementptr {self.kind}, ptr {self.name}, {spread(index, 1)}")
        return Memory(self.kind, moved.name)

    def vector(self, index: Any = 0, lanes: int = LANES) -> Value:
        return _emit(self.kind, lanes, f"load {Value(self.kind, lanes, '').type}, ptr {(self + index).name}, align 1")

    def __getitem__(self, index: Any) -> Value:
        return self.vector(index, 1)

    def __setitem__(self, index: Any, value: Any) -> None:
        _line(f"store {spread(value, 1, self.kind)}, ptr {(self + index).name}, align 1")

    def prefetch(self) -> None:
        _module["prefetch"] = "", "declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"
        _line(f"call void @llvm.prefetch.p0(ptr {self.name}, i32 0, i32 3, i32 1)")

    def take_number(self) -> Value:
        """Atomically add one to the first entry, and return its old value."""
        return _emit(self.kind, 1, f"atomicrmw add ptr {self.name}, {self.kind} 1 monotonic")


class Record:
    """A ctypes structure, whose fields read as attributes. `record[n]` is the n-th of an array of them."""

    def __init__(self, structure: Any, name: str) -> None:
        self.kind, self.name = structure, name

    def __getitem__(self, index: Any) -> Record:
        return Record(self.kind, (Memory("i8", self.name) + index * ctypes.sizeof(self.kind)).name)

    def __getattr__(self, field: str) -> Any:
        if field.startswith("_"):
            raise AttributeError(field)
        declared = dict(self.kind._fields_)[field]
        name = (Memory("i8", self.name) + getattr(self.kind, field).offset).name
        if declared in _KINDS:
            return Memory(_KINDS[declared], name)[0]
        if issubclass(declared, ctypes.c_void_p):
            declared, name = declared.target, Memory("ptr", name)[0].name
        elif issubclass(declared, ctypes.Array):
            declared = declared._type_
        return Memory(_KINDS[declared], name) if declared in _KINDS else Record(declared, name)


_KINDS = {ctypes.c_int64: "i64", ctypes.c_int32: "i32", ctypes.c_uint8: "i8", ctypes.c_float: "float"}


def constant(numbers: Sequence[Any], kind: str) -> Value:
    texts = [f"{ctypes.c_uint64.from_buffer(_single(n)).value:#018x}" if kind == "float" else str(n) for n in numbers]
    return Value(kind, len(texts), texts[0] if len(texts) == 1 else f"<{', '.join(f'{kind} {t}' for t in texts)}>")


def spread(value: Any, lanes: int = LANES, kind: str = "") -> Value:
    """Broadcast a number to every lane. A vector stays as it is."""
    if not isinstance(value, Value):
        return constant([value] * lanes, kind or ("float" if isinstance(value, float) else "i64"))
    return join([value], lanes).pick([0] * lanes) if value.lanes < lanes else value.read()


def join(numbers: Sequence[Value], lanes: int = LANES) -> Value:
    vector = Value(numbers[0].kind, lanes, "poison")
    for lane, number in enumerate(numbers):
        vector = _emit(vector.kind, lanes, f"insertelement {vector}, {number}, i32 {lane}")
    return vector


def select(condition: Value, yes: Any, no: Any) -> Value:
    yes, no = (spread(value, condition.lanes) for value in _alike(yes, no))
    return _emit(yes.kind, yes.lanes, f"select {condition}, {yes}, {no}")


def intrinsic(name: str, *operands: Any) -> Value:
    """One of LLVM's functions of floats, which every processor that it knows can do without a library."""
    values = _alike(*operands)
    first = values[0]
    name = f"@llvm.{name}.{f'v{first.lanes}' if first.lanes > 1 else ''}f32"
    _module[name] = "", f"declare {first.type} {name}({', '.join(value.type for value in values)})"
    return _emit("float", first.lanes, f"call {first.type} {name}({', '.join(map(str, values))})")


@contextlib.contextmanager
def when(condition: Value) -> Iterator[None]:
    label = next(_names)
    _line(f"br {condition}, label %then{label}, label %end{label}\nthen{label}:")
    yield
    _line(f"br label %end{label}\nend{label}:")


@contextlib.contextmanager
def as_long_as(condition: Callable[[], Value]) -> Iterator[None]:
    label = next(_names)
    _line(f"br label %test{label}\ntest{label}:")
    _line(f"br {condition()}, label %body{label}, label %end{label}\nbody{label}:")
    yield
    _line(f"br label %test{label}\nend{label}:")


def loop(start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
    """Like `range`."""
    index = Variable(start)
    with as_long_as(lambda: index < stop):
        yield index.read()
        index.set(index + step)


def function(body: Callable[..., None]) -> Callable[..., None]:
    """Compile `body` once, not into every caller. Each set of plain Python arguments makes a version of its own."""

    def call(*arguments: Any) -> None:
        key = (body, *[(type(a) is Memory, a.kind) if _is_passed(a) else a for a in arguments])
        if key not in _module:
            _define(key, f"{body.__name__}{next(_names)}", "internal", body, arguments)
        _line(f"call void @{_module[key][0]}({_listed(arguments)})")

    return call


def program(entries: Sequence[Callable[..., None]], *arguments: Any) -> str:
    """The IR of C functions with these argument types, and of all that they call. Not thread-safe."""
    _module.clear()
    for entry in entries:
        _define(entry, entry.__name__, "", entry, arguments)
    return "\n".join(text for _, text in _module.values())


def _define(key: Any, name: str, linkage: str, body: Callable[..., None], arguments: Sequence[Any]) -> None:
    own = [Value(a.kind, a.lanes, "") if isinstance(a, Value) else copy.copy(a) for a in arguments]
    for argument in filter(_is_passed, own):
        argument.name = f"%v{next(_names)}"
    _bodies.append([])
    body(*own)
    lines = "\n".join(_bodies.pop())
    _module[key] = name, f'define {linkage} void @{name}({_listed(own)}) nounwind "no-builtins" {{\n{lines}\nret void}}'


def _is_passed(argument: Any) -> bool:
    return isinstance(argument, Value | Memory | Record)


def _listed(arguments: Sequence[Any]) -> str:
    return ", ".join(str(a) if isinstance(a, Value) else f"ptr {a.name}" for a in arguments if _is_passed(a))


def _alike(*operands: Any) -> list[Value]:
    values = [operand for operand in operands if isinstance(operand, Value)]
    lanes, kind = max((value.lanes for value in values), default=1), values[0].kind if values else ""
    return [spread(operand, lanes, kind) for operand in operands]


def _single(number: float) -> ctypes.c_double:
    """LLVM spells a float as the double of the same value."""
    return ctypes.c_double(ctypes.c_float(number).value)


def _allocate(type: str, count: int) -> str:
    name = f"%v{next(_names)}"
    _bodies[-1].insert(0, f"{name} = alloca {type}, i32 {count}, align 32")
    return name


def _emit(kind: str, lanes: int, instruction: str) -> Value:
    value = Value(kind, lanes, f"%v{next(_names)}")
    _line(f"{value.name} = {instruction}")
    return value


def _line(text: str) -> None:
    _bodies[-1].append(text)
