"""Parses a pickle into inert data. Nothing that it names is imported, called or even hashed."""

import pickletools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_NUMBERS = {"INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"}
_LITERALS = _NUMBERS | {"UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"}
_BYTES = {"BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"}
_PYTHON_2_STRINGS = {"STRING", "BINSTRING", "SHORT_BINSTRING"}
_SHORT_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


@dataclass(frozen=True)
class Global:
    name: str  # With its module.
    spelling: tuple[str, str] = field(default=("", ""), compare=False)


@dataclass(eq=False, repr=False)
class Call:
    """An object that a real unpickler would make. Dicts and sets are such objects too."""

    name: str
    arguments: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)  # Appended values, or alternating keys and values.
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
        for opcode, argument, _ in pickletools.genops(stream):
            machine.step(opcode.name, argument)
        return Parsed(machine.stack.pop(), stream.tell() - start, machine.persistent_ids)
    except (IndexError, KeyError, OverflowError):
        raise ValueError("it uses a value that it has not made") from None


def _global(module: Any, name: Any) -> Global:
    if type(module) is not str or type(name) is not str or len(module) + len(name) > 1000:
        raise ValueError("a class name is malformed")
    return Global(f"{'builtins' if module == '__builtin__' else module}.{name}", (module, name))


def _call(opcode: str, maker: Any, arguments: Any, keywords: Any = None) -> Call:
    if type(arguments) is not tuple:
        raise ValueError("a call's arguments are not a tuple")
    name = maker.name if isinstance(maker, Global | Call) else "an unnamed class"
    return Call(name, arguments, opcode=opcode, maker=maker, keywords=keywords)


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.persistent_ids: list[Any] = []
        self._outer: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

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
            target.adder = adder
        (target if isinstance(target, list) else target.items).extend(values)

    def step(self, opcode: str, argument: Any) -> None:
        match opcode:
            case "BINPUT" | "LONG_BINPUT" | "PUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = self.stack[-1]
            case "MARK":
                self._outer.append(self.stack)
                self.stack = []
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
            case "PROTO" | "FRAME" | "STOP":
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
            case "BINGET" | "LONG_BINGET" | "GET":
                return self._memo[argument]
            case "DUP":
                return self.stack[-1]
            case "TUPLE":
                return tuple(self._since_mark())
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
            case "GLOBAL":
                return _global(*argument.partition(" ")[::2])
            case "STACK_GLOBAL":
                return _global(*self._take(2))
            case "REDUCE" | "NEWOBJ":
                return _call(opcode, *self._take(2))
            case "NEWOBJ_EX":
                return _call(opcode, *self._take(3))
            case "INST":
                return _call("OBJ", _global(*argument.partition(" ")[::2]), tuple(self._since_mark()))
            case "OBJ":
                values = self._since_mark()
                return _call(opcode, values[0], tuple(values[1:]))
            case "BINPERSID":
                self.persistent_ids.append(found := self.stack.pop())
                # The legacy format names a module's class in this way, with its source.
                if type(found) is tuple and found[:1] == ("module",) and isinstance(found[1], Global):
                    return found[1]
                return Call(PERSISTENT, (found,))
        raise ValueError(f"the opcode {opcode} does not occur in torch's files")


def fields_of(node: Any) -> dict[str, Any]:
    """A dict's items, or an object's attributes. Anything else has none."""
    node = node.state if isinstance(node, Call) and node.has_state else node
    items = node.items if isinstance(node, Call) else []
    return {key: value for key, value in zip(items[::2], items[1::2], strict=False) if type(key) is str}
