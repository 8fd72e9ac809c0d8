"""The options by which a run keeps its steps."""

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple


class Policy(NamedTuple):
    max_to_keep: int | None = 3
    keep_every: int | None = None
    keep_best: int = 0
    best_metric: str | None = None
    best_mode: str = "min"
    keep_finite: bool = True

    def overridden(self, options: Mapping[str, Any]) -> "Policy":
        """A mode describes one metric, so the recorded mode does not pass to another metric."""
        is_same_metric = self.best_metric in (None, options.get("best_metric", self.best_metric))
        policy = (self if is_same_metric else self._replace(best_mode="min"))._replace(**options)
        if policy.keep_best and policy.best_metric is None:
            raise ValueError("keep_best needs best_metric")
        return policy

    def is_milestone(self, number: int) -> bool:
        return bool(self.keep_every and number % self.keep_every == 0)

    def dropped_by(self, later: "Policy") -> "Policy | None":
        """The rules that keep steps for good here, and that the later policy lacks."""
        rules = Policy(None, keep_finite=False)
        if self.keep_every != later.keep_every:
            rules = rules._replace(keep_every=self.keep_every)
        ranks_alike = (self.best_metric, self.best_mode) == (later.best_metric, later.best_mode)
        if self.keep_best and not (ranks_alike and self.keep_best <= later.keep_best):
            rules = rules._replace(
                keep_best=self.keep_best, best_metric=self.best_metric, best_mode=self.best_mode
            )
        return rules if rules.keep_every or rules.keep_best else None


def checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Some of a policy's fields, as plain values."""
    checked = dict(options)
    for name, value in options.items():
        if name in ("max_to_keep", "keep_every") and value is not None:
            if value < 1:
                raise ValueError(f"{name} must be at least 1, or None, not {value}")
            checked[name] = operator.index(value) if hasattr(value, "__index__") else int(value)
        elif name == "keep_best":
            if value < 0:
                raise ValueError(f"keep_best must not be negative, but is {value}")
            checked[name] = int(value)
        elif name == "best_mode" and value not in ("min", "max"):
            raise ValueError(f"best_mode must be 'min' or 'max', not {value!r}")
        elif name == "best_metric" and not isinstance(value, str | None):
            raise TypeError(f"best_metric must be a metric's name, not {value!r}")
        elif name == "keep_finite":
            checked[name] = bool(value)
    return checked
