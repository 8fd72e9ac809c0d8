"""Each stage of a save or a load asks about the same long list of keys, so the last answer is kept."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar

S = TypeVar("S")
T = TypeVar("T")

_MANY = 100


class _LastAnswer:
    keys_and_answer: tuple[list[str], Any] = ([], None)  # One attribute, so that threads see a true pair.

    def __reduce__(self) -> tuple[Any, ...]:
        return _LastAnswer, ()


def keeps_last_answer(method: Callable[[S, Sequence[str]], T]) -> Callable[[S, Sequence[str]], T]:
    """Wraps a method whose answer depends only on the keys. Its callers must not change the answer."""
    attribute = f"_last_answer_of_{method.__name__}"

    @wraps(method)
    def remembering(self: S, keys: Sequence[str]) -> T:
        if len(keys) < _MANY:
            return method(self, keys)
        last, asked = vars(self).setdefault(attribute, _LastAnswer()), list(keys)
        answer: T
        last_keys, answer = last.keys_and_answer
        if asked != last_keys:
            answer = method(self, asked)
            last.keys_and_answer = asked, answer
        return answer

    return remembering
