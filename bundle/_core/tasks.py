"""Runs work on some tensors here, or on an executor's workers."""

import os
import pickle
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from bundle._core.parallel import run_all
from bundle._core.reporting import advance, listening, notify, on_notice, on_progress, on_risk
from bundle._core.tensors import Tensors

if TYPE_CHECKING:
    from concurrent.futures import Executor

T = TypeVar("T")

_TASKS_WANTED = 64
_MIN_TASK_SIZE = 8 << 20
_MAX_TASK_SIZE = 1 << 30


def task_size(total: int) -> int:
    """Depends only on the data, so that the result does not depend on the cluster."""
    return min(max(total // _TASKS_WANTED, _MIN_TASK_SIZE), _MAX_TASK_SIZE)


def run_tasks(
    tasks: Sequence[Callable[[Tensors], T]],
    tensors: Tensors,
    sizes: Sequence[int],
    executor: "Executor | None",
    threads: int = 1,
) -> list[T]:
    """Each task's result. A task may be run twice. No task is still running when this returns."""
    if executor is None or not tensors.traits.is_portable:
        return run_all([partial(task, tensors) for task in tasks], threads)
    from concurrent.futures import as_completed, wait

    recipe = pickle.dumps(tensors)
    futures, allows_risks = {}, on_risk.get() is not None
    try:
        for task, size in zip(tasks, sizes, strict=True):
            # Dask would otherwise answer with the result of an earlier task that had equal arguments.
            futures[executor.submit(_run, pickle.dumps(task), recipe, allows_risks, os.urandom(16).hex())] = (
                size
            )
        for future in as_completed(futures):
            for notice in future.result()[1]:
                notify(notice)
            advance(futures[future])
    except Exception:
        wait(futures)  # Otherwise a straggler would write its part after the clean-up.
        raise
    except BaseException:
        for future in futures:
            future.cancel()
        raise
    return [future.result()[0] for future in futures]


def _run(task: bytes, recipe: bytes, allows_risks: bool, _unique: str) -> tuple[Any, list[str]]:
    notices: list[str] = []
    with (
        pickle.loads(recipe) as tensors,
        listening(on_notice, notices.append),
        listening(on_progress, None),
        listening(on_risk, notices.append if allows_risks else None),
    ):
        return pickle.loads(task)(tensors), notices
