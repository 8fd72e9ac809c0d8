"""Which steps to keep. Deciding is apart from deleting."""

import math
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Retention:
    max_to_keep: int | None
    keep_every: int | None
    keep_best: int
    best_metric: str | None
    best_mode: str

    def __post_init__(self) -> None:
        for name, value in (("max_to_keep", self.max_to_keep), ("keep_every", self.keep_every)):
            if value is not None and value < 1:
                raise ValueError(f"{name} must be at least 1, or None, not {value}")
        if self.keep_best < 0 or (self.keep_best and self.best_metric is None):
            raise ValueError("keep_best must not be negative, and needs best_metric")
        if self.best_mode not in ("min", "max"):
            raise ValueError(f"best_mode must be 'min' or 'max', not {self.best_mode!r}")

    def kept(self, metrics: Mapping[int, Mapping[str, float]]) -> set[int]:
        """Of these intact steps, each with its metrics."""
        steps = sorted(metrics, reverse=True)
        sign = 1 if self.best_mode == "min" else -1
        scores = {step: sign * metrics[step].get(self.best_metric or "", math.nan) for step in steps}
        ranked = sorted((step for step in steps if not math.isnan(scores[step])), key=scores.__getitem__)
        periodic = [step for step in steps if self.keep_every and step % self.keep_every == 0]
        return {*steps[: self.max_to_keep], *ranked[: self.keep_best], *periodic}
