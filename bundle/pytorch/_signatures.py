"""The methods in TorchScript source, and their signatures.

Only headers are parsed: a whole file need not be Python, as an attribute may be called `from`.
Malformed source raises ValueError.
"""

import ast
import inspect
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from textwrap import dedent
from typing import Any, NamedTuple

_TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|[][(){},]')
_FAKE_TYPES = {"SymInt": "int", "ScalarType": "int", "Layout": "int", "MemoryFormat": "int"}
_FAKE_TYPES |= {"SymFloat": "float", "SymBool": "bool"}
_MAX_DEFAULT_SIZE = 100_000


class _Expression(str):
    """A default that is not a literal, as the source spells it."""

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True)
class ArgumentDef:
    """One argument of a method. With no default, `default` is `inspect.Parameter.empty`."""

    name: str
    type: str
    default: Any = inspect.Parameter.empty

    @property
    def fake_type(self) -> str:
        """The type with symbolic and enumerated types replaced by the plain ones that stand for them."""
        return re.sub(r"[\w.]+", lambda name: _FAKE_TYPES.get(name[0], name[0]), self.type)

    def __str__(self) -> str:
        default = "" if self.default is inspect.Parameter.empty else f" = {self.default!r}"
        return f"{self.name}: {self.type}{default}"


class Method(NamedTuple):
    name: str  # With its class.
    source: str
    arguments: tuple[ArgumentDef, ...]
    returns: str


def methods_in(source: str, constants: Mapping[str, Any]) -> Iterator[Method]:
    for definition in re.split(r"^(?=\S)", source, flags=re.MULTILINE):
        if cls := re.match(r"class ([^\s(:]+)", definition):
            for member in re.split(r"^(?=  \S)", definition, flags=re.MULTILINE):
                if header := re.match(r"  def ([^\s(]+)\(", member):
                    arguments, end = _split_arguments(member, header.end())
                    returns = (
                        member[end:].partition("\n")[0].strip().removeprefix("->").removesuffix(":").strip()
                    )
                    yield Method(
                        f"{cls[1]}.{header[1]}",
                        dedent(member),
                        tuple(_argument(text, constants) for text in arguments),
                        returns,
                    )


def _split_arguments(text: str, start: int) -> tuple[list[str], int]:
    arguments, depth = [], 0
    for token in _TOKEN.finditer(text, start):
        if depth == 0 and token[0] in (",", ")"):
            arguments.append(text[start : token.start()].strip())
            start = token.end()
            if token[0] == ")":
                return [argument for argument in arguments if argument not in ("", "*")], start
        depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}"))
    raise ValueError("a method's header does not end")


def _argument(text: str, constants: Mapping[str, Any]) -> ArgumentDef:
    declaration, has_default, default = text.partition("=")
    name, _, annotation = (part.strip() for part in declaration.partition(":"))
    return ArgumentDef(
        name,
        annotation or "Tensor",
        _default(default.strip(), constants) if has_default else inspect.Parameter.empty,
    )


def _default(text: str, constants: Mapping[str, Any]) -> Any:
    if text in constants:
        return constants[text]
    if text in ("inf", "-inf", "nan"):
        return float(text)
    if empty := re.fullmatch(r"annotate\(.*, (\[\]|\{\}|None)\)", text):
        text = empty[1]
    try:
        return ast.literal_eval(text) if len(text) < _MAX_DEFAULT_SIZE else _Expression(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return _Expression(text)
