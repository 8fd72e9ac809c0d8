"""Four workers write slices of a model, one merge joins them, and three workers restore it."""

import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

import bundle

SHAPES = {"embedding": (12_000, 512), "dense/kernel": (512, 2048), "dense/bias": (2048,)}


def weights(key: str) -> np.ndarray:
    return np.random.default_rng(len(key)).standard_normal(SHAPES[key], np.float32)


def rows(key: str, worker: int, workers: int) -> slice:
    count = SHAPES[key][0]
    return slice(count * worker // workers, count * (worker + 1) // workers)


def write(folder: str, worker: int) -> str:
    prefix = f"{folder}/parts/{worker}"
    with bundle.BundleWriter(prefix) as writer:
        for key, shape in SHAPES.items():
            mine = rows(key, worker, 4)
            writer.add_slice(key, shape, mine, weights(key)[mine])
        writer.add("step", np.int64(1000))  # Every worker saves it; the merge keeps one.
    return prefix


def restore(prefix: str, worker: int) -> str:
    with bundle.BundleReader(prefix) as reader:
        for key in SHAPES:
            mine = rows(key, worker, 3)
            np.testing.assert_array_equal(reader.lookup_slice(key, mine), weights(key)[mine])
        return f"Worker {worker} of 3 restored its rows at step {reader['step']}, and they are equal."


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(4) as workers:
        parts = list(workers.map(partial(write, folder), range(4)))
        bundle.merge(parts, f"{folder}/model", move=True)
        print("Four workers wrote their slices, which are now one bundle:\n", flush=True)
        subprocess.run([sys.executable, "-m", "bundle", "ls", f"{folder}/model"], check=True)
        print("", *workers.map(partial(restore, f"{folder}/model"), range(3)), sep="\n")


if __name__ == "__main__":
    main()
