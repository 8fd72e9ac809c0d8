"""Places the steps that record no time of their own, such as TensorFlow's, among those that do."""

from collections.abc import Callable, Collection, Mapping

from bundle._checkpoint.run.step import Step
from bundle._checkpoint.state_file import State

_LISTED_LONG_AGO = -(1 << 40)
_LARGEST_COUNTED = 1 << 39


def dated(
    steps: Mapping[str, Step], undated: Collection[str], state: State, modified: Callable[[str], float]
) -> dict[str, Step]:
    """The steps by name, with a serial for each of those that are `undated`.

    The state file lists the saves in order. A step that it does not list is older than all that it does,
    unless its number is the highest and its file is no older than the latest's.
    """
    result = dict(steps)
    listed = [name for name in state.names if name in steps]  # The latest first.
    count = next((at for at, name in enumerate(listed) if name not in undated), len(listed))
    has_times = len(undated) < len(steps)
    serial = steps[listed[count]].serial if count < len(listed) else _LISTED_LONG_AGO
    for name in reversed(listed[:count]):  # These were saved after the last that has a serial.
        seconds = state.times.get(name) or (modified(name) if has_times else 0)
        untimed = _LISTED_LONG_AGO + min(steps[name].number, _LARGEST_COUNTED)  # Alike in every copy.
        serial = max(serial + 1, round(seconds * 1e6) if seconds else untimed)
        result[name] = steps[name]._replace(serial=serial)
    for later, name in zip(listed[count:], listed[count + 1 :], strict=False):
        if name in undated:
            result[name] = steps[name]._replace(serial=result[later].serial - 1)
    unlisted = set(undated).difference(listed)
    placed = [step for name, step in result.items() if name not in unlisted]
    if unlisted and placed:
        latest = max(placed, key=lambda step: step.order)
        higher = sorted(steps[name] for name in unlisted if steps[name].number > latest.number)
        serial = latest.serial
        for step in higher:
            if step.number not in state.abandoned and modified(step.name) >= modified(latest.name):
                result[step.name] = step._replace(serial=(serial := serial + 1))
    return result
