"""Today's code beside the last release, each in a process that takes its turn."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from timing import OURS, Row, against, race

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT))
from tests.support.oracles import RELEASES  # noqa: E402

WORKER = """
import gc, itertools, os, subprocess, sys, numpy as np, bundle
from models import tiny, transformer, write_parts
from timing import fresh_folder
assert bundle.__file__.startswith(sys.argv[1])
model, small, steps = transformer(), tiny(50_000), itertools.count()
words = {"words": np.array([b"token-%d" % n for n in range(1_000_000)], object)}
for name, state in zip(("m", "m.pt", "m.safetensors", "small", "words"), (*[model] * 3, small, words)):
    bundle.save(f"in/{name}", state)
whole = np.ones((8192, 8192), np.float32)
for name, axis, size in (("rows", 0, 512), ("columns", 1, 1024)):
    with bundle.BundleWriter(f"in/{name}") as writer:
        for at in range(0, 8192, size):
            region = (slice(None),) * axis + (slice(at, at + size),)
            writer.add_slice("w", whole.shape, region, whole[region])
bundle.save("in/few", few := tiny(20))
parts, manager = write_parts("parts", 32, 1000), bundle.CheckpointManager("run", max_to_keep=1)
for line in sys.stdin:
    result = eval(line)
    print(flush=True)
"""
JOBS = {
    "Save 512 MB, not durable": "bundle.save('out/m', model, durable=False)",
    "Save 512 MB, durable": "bundle.save('out/m', model)",
    "Load 512 MB": "bundle.load('in/m')",
    "Load 512 MB from .pt": "bundle.load('in/m.pt')",
    "Convert safetensors to .pt": "bundle.save('out/m.pt', bundle.open('in/m.safetensors'), durable=False)",
    "Join row slices": "bundle.load('in/rows')",
    "Join column slices": "bundle.load('in/columns')",
    "Save 50,000 small tensors": "bundle.save('out/m', small, durable=False)",
    "Load 50,000 small tensors": "bundle.load('in/small')",
    "Open those and read one, 100 times": "[bundle.open('in/small')['model/layer_3123/weight_4'] for _ in "
    "range(100)]",
    "Save 20 small tensors, 100 times": "[bundle.save('out/m', few, durable=False) for _ in range(100)]",
    "Save a million strings": "bundle.save('out/m', words, durable=False)",
    "Load a million strings": "bundle.load('in/words')",
    "Merge 32 workers x 1,000 sliced tensors": "bundle.merge(parts, 'out/m', durable=False)",
    "`tensorbundle ls`": "subprocess.check_output([sys.executable, '-m', 'bundle', 'ls', 'in/few'])",
    "Stall for 512 MB of state": "manager.save(next(steps), model)",
    "A default step of 512 MB, until it is durable": "manager.save(next(steps), model), manager.wait()",
    "A default step of 50,000 small tensors": "manager.save(next(steps), small), manager.wait()",
    "Average four of 512 MB": "bundle.save('out/m', bundle.ops.average(['in/m'] * 4), durable=False)",
}


def ask(worker: "subprocess.Popen[bytes]", expression: str) -> None:
    assert worker.stdin and worker.stdout
    worker.stdin.write(expression.encode() + b"\n")
    if not worker.stdout.readline():
        raise RuntimeError(f"{expression} failed")


def run() -> Iterator[Row]:
    release, workers = RELEASES[-1], {}
    os.mkdir("code")
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", release, "bundle"])
    subprocess.run(["tar", "-xC", "code"], input=archive, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", "code", ROOT / "bundle"], check=True)
    with ExitStack() as stack:
        for name, code in ((OURS, ROOT), (release, Path("code").resolve())):
            os.mkdir(name)
            environment = os.environ | {
                "PYTHONPATH": os.pathsep.join([str(code), str(Path(__file__).parent)])
            }
            command = [sys.executable, "-c", WORKER, str(code)]
            workers[name] = stack.enter_context(
                subprocess.Popen(command, 0, cwd=name, env=environment, stdin=-1, stdout=-1)
            )

        def reset() -> None:
            for worker in workers.values():
                ask(
                    worker,
                    "manager.wait(), fresh_folder('out'), globals().pop('result', 0) is None, gc.collect()",
                )

        for work, expression in JOBS.items():
            contenders = {name: partial(ask, worker, expression) for name, worker in workers.items()}
            yield from against(work, race(contenders, reset, runs=9), {})
