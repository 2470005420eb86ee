"""A pickle parser that builds a description of the objects, never the objects.

``pickle.Unpickler`` with a guarded ``find_class`` would run no code either, but a few bytes can
still make it allocate gigabytes (a memo index, a length) or overflow the C stack (hashing a deep
tuple). Here nothing is called or hashed, and everything is counted.
"""

from __future__ import annotations

import codecs
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ckptreg._formats.blob import Blob
from ckptreg._formats.limits import Budget, LimitError, MalformedError


@dataclass(frozen=True, slots=True)
class Name:
    """A class, function or constant that the file refers to, such as ``torch.float32``."""

    path: str


class Call:
    """``function(*args)``, with the state, items and flat key-value pairs given to the result."""

    __slots__ = ("args", "function", "items", "pairs", "state")

    def __init__(self, function: Any, args: Any = ()) -> None:
        self.function, self.args = function, args
        self.state: Any = None
        self.items: list[Any] | None = None
        self.pairs: list[Any] | None = None


DICT, SET, PERSISTENT = Name("builtins.dict"), Name("builtins.set"), Name("<persistent id>")


class _CutShortError(MalformedError):
    def __init__(self) -> None:
        super().__init__("it ends too soon, so it was probably cut short")


def parse_at(blob: Blob, offset: int, budget: Budget) -> tuple[Any, int]:
    """The pickle that starts at an offset, and where it ends, without reading far past it."""
    size = 2**10
    while True:
        size = min(size * 16, blob.size - offset)
        try:
            root, length = parse(blob.read(offset, size), budget)
        except _CutShortError:
            if offset + size == blob.size:
                raise
        else:
            return root, offset + length


def parse(data: bytes, budget: Budget) -> tuple[Any, int]:
    """The pickle at the start of ``data``, and its length."""
    return _Machine(data, budget).run()


def text(data: bytes) -> str:
    """Python 2 had one type for text and bytes. This decoding can be undone by ``raw``."""
    return data.decode("utf-8", "surrogateescape")


def raw(value: bytes | str) -> bytes:
    return value.encode("utf-8", "surrogateescape") if isinstance(value, str) else value


def _unicode(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _long(data: bytes) -> int:
    if len(data) > 1024:
        raise LimitError("it holds an integer of more than 1,024 bytes")
    return int.from_bytes(data, "little", signed=True)


# Opcodes that push one value: constants, fixed fields, counted bytes and lines of text.
_CONSTANTS = {b"N"[0]: None, 0x88: True, 0x89: False, b")"[0]: ()}
_FOUR_BYTES = struct.Struct("<I")
_FIELDS = {ord(op): struct.Struct(f) for op, f in {"J": "<i", "M": "<H", "G": ">d"}.items()}
_COUNTED: dict[int, tuple[int, Callable[[bytes], Any]]] = {
    ord("X"): (4, _unicode),
    0x8C: (1, _unicode),
    0x8D: (8, _unicode),
    ord("U"): (1, text),
    ord("T"): (4, text),
    ord("C"): (1, bytes),
    ord("B"): (4, bytes),
    0x8E: (8, bytes),
    0x96: (8, bytes),
    0x8A: (1, _long),
    0x8B: (4, _long),
}
_LINES: dict[int, Callable[[bytes], Any]] = {
    ord("I"): lambda line: line == b"01" if line in (b"00", b"01") else int(line[:2500]),
    ord("L"): lambda line: int(line.rstrip(b"L")[:2500]),
    ord("F"): float,
    ord("V"): lambda line: line.decode("raw-unicode-escape"),
    ord("S"): lambda line: text(codecs.escape_decode(line[1:-1])[0]),
    ord("P"): lambda line: Call(PERSISTENT, text(line)),
}


class _Machine:
    def __init__(self, data: bytes, budget: Budget) -> None:
        self.data, self.position, self.budget = data, 0, budget
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        self.objects = budget.objects

    def run(self) -> tuple[Any, int]:
        data, stack, marks, memo = self.data, self.stack, self.marks, self.memo
        push, position, end = stack.append, 0, len(data)
        four_bytes, fast_end = _FOUR_BYTES.unpack_from, end - 4
        # The opcodes that make up nearly all of a state dict are inline, for speed.
        for count in range(1, self.budget.instructions):
            if position >= end:
                raise _CutShortError
            op = data[position]
            position += 1
            if op == 0x72 and position <= fast_end:  # LONG_BINPUT
                memo[four_bytes(data, position)[0]] = stack[-1]
                position += 4
            elif op == 0x68 and position < end:  # BINGET
                push(memo[data[position]])
                position += 1
            elif op == 0x4B and position < end:  # BININT1
                push(data[position])
                position += 1
            elif op == 0x28:  # MARK
                marks.append(len(stack))
            elif op == 0x74 and self.objects > 0:  # TUPLE
                start = marks.pop()
                stack[start:] = [tuple(stack[start:])]
                self.objects -= 1
            elif op == 0x85 and self.objects > 0:  # TUPLE1
                stack[-1] = (stack[-1],)
                self.objects -= 1
            elif op == 0x86 and self.objects > 0:  # TUPLE2
                stack[-2:] = [(stack[-2], stack[-1])]
                self.objects -= 1
            elif op == 0x52 and self.objects > 0:  # REDUCE
                args = stack.pop()
                stack[-1] = Call(stack[-1], args)
                self.objects -= 1
            elif op == 0x51 and self.objects > 0:  # BINPERSID
                stack[-1] = Call(PERSISTENT, stack[-1])
                self.objects -= 1
            elif op == 0x58 and position <= fast_end:  # BINUNICODE
                start = position + 4
                position = start + four_bytes(data, position)[0]
                if position > end:
                    raise _CutShortError
                push(data[start:position].decode("utf-8", "surrogatepass"))
            elif op in _CONSTANTS:
                push(_CONSTANTS[op])
            elif op == 0x2E:  # STOP
                self.budget.instructions -= count
                self.budget.objects = self.objects
                return stack.pop(), position
            else:
                self.position = position
                self.step(op)
                position = self.position
        raise LimitError("its pickle has too many instructions for a file of its size")

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > len(self.data):
            raise _CutShortError
        return self.data[start : self.position]

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def line(self) -> bytes:
        end = self.data.find(b"\n", self.position)
        if end < 0:
            raise _CutShortError
        return self.take(end + 1 - self.position)[:-1]

    def pop(self, count: int | None = None) -> list[Any]:
        """The top ``count`` values, or those above the last mark."""
        start = self.marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise MalformedError("its pickle takes more values than it gives")
        values = self.stack[start:]
        del self.stack[start:]
        return values

    def push(self, value: Any) -> None:
        self.objects -= 1
        if self.objects < 0:
            raise LimitError("it describes too many objects for a file of its size")
        self.stack.append(value)

    def step(self, op: int) -> None:
        if op in _STEPS:
            _STEPS[op](self)
        elif op in _COUNTED:
            width, convert = _COUNTED[op]
            self.stack.append(convert(self.take(self.number(width))))
        elif op in _FIELDS:
            self.stack.append(_FIELDS[op].unpack(self.take(_FIELDS[op].size))[0])
        elif op in _LINES:
            self.push(_LINES[op](self.line()))
        else:
            raise MalformedError(f"its pickle has the unknown instruction {op:#04x}")

    def name(self, module: str, name: str) -> Name:
        if not (isinstance(module, str) and isinstance(name, str)) or len(module + name) > 1024:
            raise MalformedError("its pickle names a class by something that is not a name")
        self.objects -= len(module + name) // 32
        module = {"__builtin__": "builtins", "copy_reg": "copyreg"}.get(module, module)
        return Name(f"{module}.{name}")

    def line_name(self) -> Name:
        return self.name(text(self.line()), text(self.line()))

    def extend(self, values: list[Any]) -> None:
        target = self.stack[-1]
        if isinstance(target, Call):
            target.items = target.items or []
            target = target.items
        list.extend(target, values)

    def update(self, pairs: list[Any]) -> None:
        target = self.stack[-1]
        target.pairs = target.pairs or []
        target.pairs.extend(pairs)

    def build(self) -> None:
        state = self.stack.pop()
        self.stack[-1].state = state

    def filled(self, function: Name, fill: Callable[[_Machine, list[Any]], None]) -> None:
        values = self.pop()
        self.push(Call(function))
        fill(self, values)

    def instance(self, function: Any, *args: Any) -> None:
        self.push(Call(function, args))

    def remember(self, index: int) -> None:
        if index >= 2**32:
            raise MalformedError("its pickle has an impossible memo index")
        self.memo[index] = self.stack[-1]
        if len(self.memo) > 4 * self.budget.objects:
            raise LimitError("it remembers too many objects for a file of its size")

    def discard(self) -> None:
        self.pop(None if self.marks and self.marks[-1] == len(self.stack) else 1)


_STEPS_BY_OPCODE: dict[bytes, Callable[[_Machine], Any]] = {
    b"\x80": lambda m: m.take(1),  # PROTO
    b"\x95": lambda m: m.take(8),  # FRAME
    b"K": lambda m: m.stack.append(m.number(1)),
    b"(": lambda m: m.marks.append(len(m.stack)),
    b"0": _Machine.discard,
    b"1": _Machine.pop,
    b"2": lambda m: m.push(m.stack[-1]),
    # The memo.
    b"q": lambda m: m.remember(m.number(1)),
    b"r": lambda m: m.remember(m.number(4)),
    b"p": lambda m: m.remember(abs(int(m.line()[:20]))),
    b"\x94": lambda m: m.remember(len(m.memo)),
    b"h": lambda m: m.stack.append(m.memo[m.number(1)]),
    b"j": lambda m: m.stack.append(m.memo[m.number(4)]),
    b"g": lambda m: m.stack.append(m.memo[int(m.line()[:20])]),
    # Tuples, lists, dicts and sets.
    b"t": lambda m: m.push(tuple(m.pop())),
    b"\x85": lambda m: m.push(tuple(m.pop(1))),
    b"\x86": lambda m: m.push(tuple(m.pop(2))),
    b"\x87": lambda m: m.push(tuple(m.pop(3))),
    b"]": lambda m: m.push([]),
    b"l": lambda m: m.push(m.pop()),
    b"a": lambda m: m.extend(m.pop(1)),
    b"e": lambda m: m.extend(m.pop()),
    b"}": lambda m: m.push(Call(DICT)),
    b"d": lambda m: m.filled(DICT, _Machine.update),
    b"s": lambda m: m.update(m.pop(2)),
    b"u": lambda m: m.update(m.pop()),
    b"\x8f": lambda m: m.push(Call(SET)),
    b"\x90": lambda m: m.extend(m.pop()),
    b"\x91": lambda m: m.filled(Name("builtins.frozenset"), _Machine.extend),
    # Names, and the calls that would make objects of them.
    b"c": lambda m: m.push(m.line_name()),
    b"\x93": lambda m: m.push(m.name(*m.pop(2))),
    b"R": lambda m: m.push(Call(*m.pop(2))),
    b"\x81": lambda m: m.push(Call(*m.pop(2))),
    b"\x92": lambda m: m.push(Call(*m.pop(3)[:2])),
    b"i": lambda m: m.instance(m.line_name(), *m.pop()),
    b"o": lambda m: m.instance(*m.pop()),
    b"b": _Machine.build,
    b"Q": lambda m: m.push(Call(PERSISTENT, m.stack.pop())),
}
_STEPS = {opcode[0]: step for opcode, step in _STEPS_BY_OPCODE.items()}
