"""Which steps to keep. Deciding is apart from deleting."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Protocol


class Steps(Protocol):
    damaged: set[int]

    def metrics(self, step: int) -> Mapping[str, float] | None:
        """None unless a manager of ours wrote the step."""

    def ours(self, steps: Sequence[int]) -> list[int]:
        """Those that one did."""

    def levels(self, step: int) -> Mapping[str, int] | None:
        """How far from finite each tensor is, if it is not finite. None for a damaged step."""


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

    @property
    def policy(self) -> dict[str, Any]:
        """The options that keep steps for good, as a step's note records them."""
        policy: dict[str, Any] = {"keep_every": int(self.keep_every)} if self.keep_every else {}
        if self.keep_best:
            policy |= {
                "keep_best": int(self.keep_best),
                "best_metric": self.best_metric,
                "best_mode": self.best_mode,
            }
        return policy

    def inherited(self, policy: Mapping[str, Any] | None, past: Sequence[int], steps: Steps) -> set[int]:
        """The steps that an earlier manager with that policy kept for good, and that this one might not."""
        if policy is None:  # Release 0.1 recorded none, but whatever outlived the latest few had a reason.
            return set(replace(self, max_to_keep=self.max_to_keep or 3).expired(past, steps, ()))
        every, count = policy.get("keep_every"), policy.get("keep_best", 0)
        ranking = policy.get("best_metric"), policy.get("best_mode", "min")
        is_covered = ranking == (self.best_metric, self.best_mode) and count <= self.keep_best
        earlier = Retention(
            None,
            None if every == self.keep_every else every,
            0 if is_covered else count,
            ranking[0],
            ranking[1],
            False,
        )
        return earlier.kept_for_good(past, steps)

    def kept_for_good(self, past: Sequence[int], steps: Steps) -> set[int]:
        kept = {step for step in past if step % self.keep_every == 0} if self.keep_every else set()
        ours = steps.ours(past) if self.keep_best else []
        names = {name for step in ours for name in steps.metrics(step) or ()}
        # Until the metric turns up, its name may be misspelt, so the best by every metric are kept.
        for name in {self.best_metric} & names or names:
            # A damaged best stays too, since damage may pass or be mended.
            for candidates in (ours, [step for step in ours if step not in steps.damaged]):
                kept.update(self._best(str(name), candidates, steps))
        return kept

    def expired(self, past: Sequence[int], steps: Steps, pinned: Collection[int]) -> list[int]:
        """Of these steps, which are in falling order. It looks into as few of them as it can."""
        if self.max_to_keep is None:
            return []
        sound = (step for step in past if step not in steps.damaged and steps.metrics(step) is not None)
        recent = list(islice(sound, self.max_to_keep))
        if len(recent) < self.max_to_keep:
            return []
        kept = {*pinned, *self.kept_for_good(past, steps)}
        older = steps.ours([step for step in past if step < recent[-1] and step not in kept])
        return sorted(step for step in older if not (self.keep_finite and _is_last_sound(step, past, steps)))

    def _best(self, name: str, candidates: Sequence[int], steps: Steps) -> list[int]:
        sign = 1 if self.best_mode == "min" else -1
        scores = {step: sign * (steps.metrics(step) or {}).get(name, math.nan) for step in candidates}
        scored = (step for step in candidates if not math.isnan(scores[step]))
        return sorted(scored, key=scores.__getitem__)[: self.keep_best]


def _is_last_sound(step: int, past: Sequence[int], steps: Steps) -> bool:
    """Whether some tensor is nearer to finite here than in every later step.

    A mask of infinities is the same in all of them, so it keeps no step.
    """
    later = (found for other in past if other > step and (found := steps.levels(other)) is not None)
    worse = dict(next(later, {}))
    if not worse or (own := steps.levels(step)) is None:
        return False
    worse = {key: level for key, level in worse.items() if level > own.get(key, 0)}
    while worse and (levels := next(later, None)) is not None:
        worse = {key: level for key, level in worse.items() if levels.get(key, 0) > own.get(key, 0)}
    return bool(worse)
