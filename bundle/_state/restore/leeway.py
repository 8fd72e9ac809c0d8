"""What a restore allows to differ between the template and what was saved."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import NamedTuple

from bundle._state import tree as trees
from bundle._state.tree import Path

Patterns = str | Iterable[str]


class Leeway(NamedTuple):
    fresh: Sequence[str] = ()  # These may stay as they are, if nothing that fits them was saved.
    skip: Sequence[str] = ()  # These are not restored, and either side may lack them.

    @classmethod
    def of(cls, fresh: Patterns, skip: Patterns) -> "Leeway":
        return cls(
            *([patterns] if isinstance(patterns, str) else list(patterns) for patterns in (fresh, skip))
        )

    def skips(self, path: Path) -> bool:
        return _matches(path, self.skip)

    def may_stay(self, path: Path) -> bool:
        return _matches(path, self.fresh) or self.skips(path)


def _matches(path: Path, patterns: Sequence[str]) -> bool:
    """A pattern covers everything below what it matches."""
    if not patterns:
        return False
    labels = accumulate(trees.label(path).split("/"), lambda start, step: f"{start}/{step}")
    return any(label == pattern or fnmatchcase(label, pattern) for label in labels for pattern in patterns)


def patterns_for(paths: Iterable[Path], limit: int = 8) -> list[str]:
    """Suggests one for each layer, such as model/head.*, where several of its tensors are among them."""
    by_layer: dict[str, list[str]] = {}
    for label in dict.fromkeys(map(trees.label, paths)):
        by_layer.setdefault(label.rpartition(".")[0] or label, []).append(label)
    return [labels[0] if len(labels) == 1 else f"{layer}.*" for layer, labels in by_layer.items()][:limit]
