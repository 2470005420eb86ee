"""A pickle parser that builds a description of the objects, never the objects.

``pickle.Unpickler`` with a guarded ``find_class`` would run no code either, but a few bytes can
still make it allocate gigabytes (a memo index, a length) or overflow the C stack (hashing a deep
tuple). Here nothing is called or hashed, and everything is counted.
"""

from __future__ import annotations

import codecs
import io
import pickletools
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ckptreg._formats.blob import Blob
from ckptreg._formats.limits import Budget, CutShortError, LimitError, MalformedError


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


def parse_at(blob: Blob, offset: int, budget: Budget) -> tuple[Any, int]:
    """The pickle that starts at an offset, and where it ends, without reading far past it."""
    size = 2**10
    while True:
        size = min(size * 16, blob.size - offset)
        try:
            root, length = parse(blob.read(offset, size), budget)
        except CutShortError:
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


_CONSTANTS = {b"N"[0]: None, 0x88: True, 0x89: False, b")"[0]: ()}
_FOUR_BYTES = struct.Struct("<I")
_NUMBERS = {ord(op): struct.Struct(f) for op, f in {"J": "<i", "M": "<H", "G": ">d"}.items()}
_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}


class _Machine:
    def __init__(self, data: bytes, budget: Budget) -> None:
        self.data, self.stream, self.budget = data, io.BytesIO(data), budget
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        self.objects = budget.objects

    def run(self) -> tuple[Any, int]:
        data, stack, marks, memo = self.data, self.stack, self.marks, self.memo
        push, position, four_bytes = stack.append, 0, _FOUR_BYTES.unpack_from
        try:
            # The opcodes that make up nearly all of a state dict are inline, for speed.
            for count in range(1, self.budget.instructions):
                if self.objects < 0:
                    raise LimitError("it describes too many objects for a file of its size")
                op = data[position]
                position += 1
                if op == 0x72:  # LONG_BINPUT
                    memo[four_bytes(data, position)[0]] = stack[-1]
                    position += 4
                elif op == 0x68:  # BINGET
                    push(memo[data[position]])
                    position += 1
                elif op == 0x4B:  # BININT1
                    push(data[position])
                    position += 1
                elif op == 0x28:  # MARK
                    marks.append(len(stack))
                elif op == 0x74 or 0x85 <= op <= 0x87:  # TUPLE, and TUPLE1 to TUPLE3
                    start = marks.pop() if op == 0x74 else 0x84 - op
                    stack[start:] = [tuple(stack[start:])]
                    self.objects -= 1
                elif op in (0x52, 0x81):  # REDUCE and NEWOBJ
                    stack[-2:] = [Call(stack[-2], stack[-1])]
                    self.objects -= 1
                elif op == 0x51:  # BINPERSID
                    stack[-1] = Call(PERSISTENT, stack[-1])
                    self.objects -= 1
                elif op == 0x58:  # BINUNICODE
                    start = position + 4
                    position = start + four_bytes(data, position)[0]
                    push(data[start:position].decode("utf-8", "surrogatepass"))
                elif op in _CONSTANTS:
                    push(_CONSTANTS[op])
                elif op in _NUMBERS:
                    push(_NUMBERS[op].unpack_from(data, position)[0])
                    position += _NUMBERS[op].size
                elif op == 0x2E:  # STOP
                    self.budget.instructions -= count
                    self.budget.objects = self.objects
                    return stack.pop(), position
                else:
                    self.stream.seek(position)
                    self.step(op)
                    position = self.stream.tell()
        except (IndexError, ValueError, struct.error):
            if max(position + 8, self.stream.tell() + 1) > len(data):
                raise CutShortError from None
            raise
        raise LimitError("its pickle has too many instructions for a file of its size")

    def step(self, op: int) -> None:
        """Carry out any other instruction. pickletools knows how its argument is encoded."""
        opcode = _OPCODES.get(op)
        if opcode and opcode.name in _STEPS:
            _STEPS[opcode.name](self)
        elif opcode and opcode.arg and opcode.name not in ("EXT1", "EXT2", "EXT4"):
            self.use(opcode.name, opcode.arg.reader(self.stream))
        else:
            raise MalformedError(f"its pickle has the unknown instruction {op:#04x}")

    def use(self, name: str, argument: Any) -> None:
        if name.endswith("PUT"):
            self.remember(argument)
        elif name.endswith("GET"):
            self.stack.append(self.memo[argument])
        elif name.endswith("BINSTRING"):
            self.stack.append(text(argument.encode("latin-1")))
        elif name == "PERSID":
            self.push(Call(PERSISTENT, argument))
        elif type(argument) is int and argument.bit_length() >= 8 * 1024:
            raise LimitError("it holds an integer of more than 1,024 bytes")
        elif name not in ("PROTO", "FRAME"):
            self.stack.append(bytes(argument) if name == "BYTEARRAY8" else argument)

    def line(self) -> bytes:
        if not (line := self.stream.readline()).endswith(b"\n"):
            raise CutShortError
        return line[:-1]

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
        self.stack.append(value)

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

    def remember(self, index: int) -> None:
        if not 0 <= index < 2**32:
            raise MalformedError("its pickle has an impossible memo index")
        self.memo[index] = self.stack[-1]
        if len(self.memo) > 4 * self.budget.objects:
            raise LimitError("it remembers too many objects for a file of its size")

    def discard(self) -> None:
        self.pop(None if self.marks and self.marks[-1] == len(self.stack) else 1)


# The instructions that have no argument, or one that pickletools would take only in ASCII.
_STEPS: dict[str, Callable[[_Machine], Any]] = {
    "STRING": lambda m: m.push(text(codecs.escape_decode(m.line()[1:-1])[0])),
    "POP": _Machine.discard,
    "POP_MARK": _Machine.pop,
    "DUP": lambda m: m.push(m.stack[-1]),
    "MEMOIZE": lambda m: m.remember(len(m.memo)),
    "EMPTY_LIST": lambda m: m.push([]),
    "LIST": lambda m: m.push(m.pop()),
    "APPEND": lambda m: m.extend(m.pop(1)),
    "APPENDS": lambda m: m.extend(m.pop()),
    "EMPTY_DICT": lambda m: m.push(Call(DICT)),
    "DICT": lambda m: m.filled(DICT, _Machine.update),
    "SETITEM": lambda m: m.update(m.pop(2)),
    "SETITEMS": lambda m: m.update(m.pop()),
    "EMPTY_SET": lambda m: m.push(Call(SET)),
    "ADDITEMS": lambda m: m.extend(m.pop()),
    "FROZENSET": lambda m: m.filled(Name("builtins.frozenset"), _Machine.extend),
    "GLOBAL": lambda m: m.push(m.line_name()),
    "STACK_GLOBAL": lambda m: m.push(m.name(*m.pop(2))),
    "NEWOBJ_EX": lambda m: m.push(Call(*m.pop(3)[:2])),
    "INST": lambda m: m.push(Call(m.line_name(), m.pop())),
    "OBJ": lambda m: m.push(Call((values := m.pop())[0], values[1:])),
    "BUILD": _Machine.build,
}
