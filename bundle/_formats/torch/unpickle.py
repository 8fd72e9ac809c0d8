"""Parses a pickle into inert data. Nothing that it names is imported, called or even hashed."""

import pickletools
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

_CONSTANTS = {"NONE": None, "NEWTRUE": True}
_NUMBERS = {"INT", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"}
_LITERALS = _NUMBERS | {"UNICODE", "SHORT_BINUNICODE", "BINUNICODE8"}
_BYTES = {"BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"}
_PYTHON_2_STRINGS = {"STRING", "BINSTRING", "SHORT_BINSTRING"}
_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
_U32, _I32 = struct.Struct("<I").unpack, struct.Struct("<i").unpack
_SHORT_TUPLES = {"TUPLE2": 2, "TUPLE3": 3}


@dataclass(frozen=True)
class Global:
    name: str  # With its module.
    spelling: tuple[str, str] = field(default=("", ""), compare=False)


@dataclass(eq=False, repr=False, slots=True)
class Call:
    """An object that a real unpickler would make. Dicts and sets are such objects too."""

    name: str
    arguments: tuple[Any, ...] = ()
    state: Any = None
    items: Sequence[Any] = ()  # Appended values, or alternating keys and values.
    # How the pickle made it, so that it can be written again.
    opcode: str = "REDUCE"
    maker: Any = None
    keywords: Any = None
    adder: str = "SETITEMS"
    has_state: bool = False


class Parsed(NamedTuple):
    value: Any
    size: int
    persistent_ids: list[Any]


PERSISTENT = "persistent id"  # The name of a Call that refers to a storage.


def parse(stream: Any) -> Parsed:
    """Read one pickle, leaving the stream just after it. Raises ValueError if it is malformed."""
    start, machine = stream.tell(), _Machine()
    try:
        machine.run(stream)
        return Parsed(machine.stack.pop(), stream.tell() - start, machine.persistent_ids)
    except (IndexError, KeyError, OverflowError, struct.error):
        raise ValueError("it is cut short, or uses a value that it has not made") from None


def _global(module: Any, name: Any) -> Global:
    if type(module) is not str or type(name) is not str or len(module) + len(name) > 1000:
        raise ValueError("a class name is malformed")
    return Global(f"{'builtins' if module == '__builtin__' else module}.{name}", (module, name))


@lru_cache(maxsize=256)
def _global_of(module: bytes, name: bytes) -> Global:
    if not name.endswith(b"\n"):
        raise ValueError("a class name is malformed")
    return _global(module[:-1].decode(), name[:-1].decode())


def _call(opcode: str, maker: Any, arguments: Any, keywords: Any = None) -> Call:
    if type(arguments) is not tuple:
        raise ValueError("a call's arguments are not a tuple")
    name = maker.name if isinstance(maker, Global | Call) else "an unnamed class"
    return Call(name, arguments, None, (), opcode, maker, keywords)


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.persistent_ids: list[Any] = []
        self._outer: list[list[Any]] = []
        self._memo: list[Any] = []  # A dict would take ten times the memory.
        self._memo_out_of_turn: dict[int, Any] = {}

    def _put(self, place: int, value: Any) -> None:
        if 0 <= place <= len(self._memo):
            self._memo[place : place + 1] = [value]
        else:
            self._memo_out_of_turn[place] = value

    def _get(self, place: int) -> Any:
        return self._memo[place] if 0 <= place < len(self._memo) else self._memo_out_of_turn[place]

    def _since_mark(self) -> list[Any]:
        values, self.stack = self.stack, self._outer.pop()
        return values

    def _take(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _extend(self, adder: str, values: list[Any]) -> None:
        target = self.stack[-1]
        if not isinstance(target, list | Call):
            raise ValueError("it adds items to a value that holds none")
        if isinstance(target, Call):
            target.adder, target.items = adder, target.items or []
        (target if isinstance(target, list) else target.items).extend(values)  # type: ignore[attr-defined]

    def run(self, stream: Any) -> None:
        """The opcodes that make a tensor are read here, which is six times as fast as `pickletools`."""
        read, stack, memo, outer = stream.read, self.stack, self._memo, self._outer
        while (code := read(1)) != b".":
            if code == b"r":
                if (place := _U32(read(4))[0]) == len(memo):
                    memo.append(stack[-1])
                else:
                    self._put(place, stack[-1])
            elif code == b"h":
                stack.append(memo[place] if (place := read(1)[0]) < len(memo) else self._get(place))
            elif code == b"K":
                stack.append(read(1)[0])
            elif code == b"(":
                outer.append(stack)
                stack = []
            elif code == b"t":
                values, stack = tuple(stack), outer.pop()
                stack.append(values)
            elif code == b"X":
                stack.append(read(_U32(read(4))[0]).decode("utf-8", "surrogatepass"))
            elif code == b"R":
                arguments = stack.pop()
                stack[-1] = _call("REDUCE", stack[-1], arguments)
            elif code == b"\x85":
                stack[-1] = (stack[-1],)
            elif code == b"J":
                stack.append(_I32(read(4))[0])
            elif code == b"c":
                stack.append(_global_of(stream.readline(1000), stream.readline(1000)))
            elif code in (b"\x89", b")"):
                stack.append(False if code == b"\x89" else ())
            elif code == b"Q":
                stack[-1] = self._persistent(stack[-1])
            elif opcode := _OPCODES.get(code):
                self.stack = stack
                self.step(opcode.name, opcode.arg and opcode.arg.reader(stream))
                stack = self.stack
            else:
                raise ValueError(f"it has the unknown opcode {code!r}" if code else "it is cut short")
        self.stack = stack

    def _persistent(self, found: Any) -> Any:
        self.persistent_ids.append(found)
        # The legacy format names a module's class in this way, with its source.
        if type(found) is tuple and found[:1] == ("module",) and isinstance(found[1], Global):
            return found[1]
        return Call(PERSISTENT, (found,))

    def step(self, opcode: str, argument: Any) -> None:
        match opcode:
            case "BINPUT" | "PUT" | "MEMOIZE":
                count = len(self._memo) + len(self._memo_out_of_turn)
                self._put(count if argument is None else argument, self.stack[-1])
            case "APPEND" | "SETITEM":
                self._extend(opcode + "S", self._take(1 if opcode == "APPEND" else 2))
            case "APPENDS" | "SETITEMS" | "ADDITEMS":
                self._extend(opcode, self._since_mark())
            case "BUILD":
                state = self.stack.pop()
                if not isinstance(self.stack[-1], Call):
                    raise ValueError("it sets the state of a value that has none")
                self.stack[-1].state, self.stack[-1].has_state = state, True
            case "POP" if self.stack:
                self.stack.pop()
            case "POP" | "POP_MARK":
                self._since_mark()
            case "PROTO" | "FRAME":
                pass
            case _:
                value = self._make(opcode, argument)
                self.stack.append(value)

    def _make(self, opcode: str, argument: Any) -> Any:
        if opcode in _LITERALS:
            return argument
        if opcode in _CONSTANTS:
            return _CONSTANTS[opcode]
        if opcode in _SHORT_TUPLES:
            return tuple(self._take(_SHORT_TUPLES[opcode]))
        if opcode in _BYTES:
            return bytes(argument)
        if opcode in _PYTHON_2_STRINGS:
            return argument.encode("latin-1").decode(errors="surrogateescape")
        match opcode:
            case "LONG_BINGET" | "GET":
                return self._get(argument)
            case "DUP":
                return self.stack[-1]
            case "EMPTY_LIST" | "LIST":
                return self._since_mark() if opcode == "LIST" else []
            case "EMPTY_DICT" | "DICT":
                return Call(
                    "builtins.dict", items=self._since_mark() if opcode == "DICT" else [], opcode="EMPTY_DICT"
                )
            case "EMPTY_SET":
                return Call("builtins.set", opcode=opcode)
            case "FROZENSET":
                return _call("REDUCE", _global("builtins", "frozenset"), (self._since_mark(),))
            case "STACK_GLOBAL":
                return _global(*self._take(2))
            case "NEWOBJ":
                return _call(opcode, *self._take(2))
            case "NEWOBJ_EX":
                return _call(opcode, *self._take(3))
            case "INST":
                return _call("OBJ", _global(*argument.partition(" ")[::2]), tuple(self._since_mark()))
            case "OBJ":
                values = self._since_mark()
                return _call(opcode, values[0], tuple(values[1:]))
        raise ValueError(f"the opcode {opcode} does not occur in torch's files")


def fields_of(node: Any) -> dict[str, Any]:
    """A dict's items, or an object's attributes. Anything else has none."""
    node = node.state if isinstance(node, Call) and node.has_state else node
    items = node.items if isinstance(node, Call) else []
    return {key: value for key, value in zip(items[::2], items[1::2], strict=False) if type(key) is str}
