"""Which steps to keep. Deciding is apart from deleting."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Protocol


@dataclass(frozen=True)
class Retention:
    max_to_keep: int | None
    keep_every: int | None
    keep_best: int
    best_metric: str | None
    best_mode: str
    keep_finite: bool

    def __post_init__(self) -> None:
        for name, value in (("max_to_keep", self.max_to_keep), ("keep_every", self.keep_every)):
            if value is not None and value < 1:
                raise ValueError(f"{name} must be at least 1, or None, not {value}")
        if self.keep_best < 0 or (self.keep_best and self.best_metric is None):
            raise ValueError("keep_best must not be negative, and needs best_metric")
        if self.best_mode not in ("min", "max"):
            raise ValueError(f"best_mode must be 'min' or 'max', not {self.best_mode!r}")

    def expired(self, falling: Iterable[int], steps: "Steps") -> list[int]:
        """Of these steps, which are in falling order. It looks into as few of them as it can."""
        if self.max_to_keep is None:
            return []
        past = list(falling)
        sound = (step for step in past if step not in steps.damaged and steps.metrics(step) is not None)
        recent = list(islice(sound, self.max_to_keep))
        if len(recent) < self.max_to_keep:
            return []
        older = [
            step
            for step in past
            if step < recent[-1] and not (self.keep_every and step % self.keep_every == 0)
        ]
        if not (older := steps.ours(older)):
            return []
        ours = steps.ours(past) if self.keep_best else []
        # A damaged best stays too, since damage may pass or be mended.
        kept = {
            *self._best(ours, steps),
            *self._best([step for step in ours if step not in steps.damaged], steps),
        }
        if self.keep_finite:
            intact = (step for step in past if step not in steps.damaged and steps.metrics(step) is not None)
            kept.update(islice(filter(steps.is_finite, intact), 1))
        return sorted(set(older) - kept)

    def _best(self, candidates: Sequence[int], steps: "Steps") -> list[int]:
        sign = 1 if self.best_mode == "min" else -1
        scores = {
            step: sign * (steps.metrics(step) or {}).get(self.best_metric or "", math.nan)
            for step in candidates
        }
        return sorted((step for step in candidates if not math.isnan(scores[step])), key=scores.__getitem__)[
            : self.keep_best
        ]


class Steps(Protocol):
    damaged: set[int]

    def metrics(self, step: int) -> Mapping[str, float] | None:
        """None unless a manager of ours wrote the step."""

    def ours(self, steps: Sequence[int]) -> list[int]:
        """Those that one did."""

    def is_finite(self, step: int) -> bool: ...
