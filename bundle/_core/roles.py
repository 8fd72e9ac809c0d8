"""What a variable is for."""

from enum import StrEnum


class Role(StrEnum):
    WEIGHT = "weight"
    STATISTIC = "statistic"  # Such as a moving mean.
    SLOT = "slot"  # An optimizer's.
    COUNTER = "counter"  # A step, a learning rate, a metric's total or a place in the data.
    SEED = "seed"
    TABLE = "table"  # The keys or the values of a lookup table.


OF_MODEL = frozenset([Role.WEIGHT, Role.STATISTIC])
