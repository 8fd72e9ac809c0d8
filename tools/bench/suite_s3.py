"""A real S3 server on loopback: a large read, and the round trips of small jobs."""

import itertools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from models import transformer
from timing import OURS, Row, against, expect_equal, race, summary

import bundle
from bundle._storage import resolve

sys.path.append(str(Path(__file__).resolve().parents[2]))
from tests.support import servers

DATA = ".data-00000-of-00001"


def contenders(s3: servers.S3, prefix: str) -> dict[str, Callable[[], Any]]:
    return {
        OURS: lambda: bundle.load(prefix, storage_options=s3.options),
        "s3fs cat_file": lambda: s3.filesystem.cat_file(prefix + DATA),
        "s3fs get_file": lambda: s3.filesystem.get_file(prefix + DATA, "download"),
    }


def round_trips(s3: servers.S3) -> Iterator[Row]:
    state, steps = {f"t{n}": np.full(1000, n) for n in range(29)}, itertools.count()
    with servers.Proxy(s3) as proxy:
        folder = resolve(proxy.folder(), proxy.options)

        def manager(name: str, **options: Any) -> bundle.CheckpointManager:
            return bundle.CheckpointManager(folder / name, blocking=True, **options)

        steady, long = manager("steady"), manager("long", keep_every=1)
        for own in [long] * 200 + [steady] * 4:
            own.save(next(steps), state)
        bundle.save(folder / "small", state)
        bundle.save(folder / "shards", state, max_shard_size=8000)
        jobs: dict[str, tuple[Callable[[], Any], int]] = {
            "open a bundle": (lambda: bundle.open(folder / "small"), 3),
            "load a small bundle": (lambda: bundle.load(folder / "small"), 5),
            "a steady `manager.save`": (lambda: steady.save(next(steps), state), 12),
            "the first save after a resume, with 200 steps kept": (
                lambda: manager("long", keep_every=1).save(next(steps), state),
                20,
            ),
            "save 29 shards": (
                lambda: bundle.save(folder / f"{next(steps)}/m", state, max_shard_size=8000),
                30,
            ),
            "load 29 shards": (lambda: bundle.load(folder / "shards"), 15),
        }
        proxy.delay = 0.02
        for work, (job, target) in jobs.items():
            depths = [proxy.depth]

            def note_depth(depths: list[int] = depths) -> None:
                depths.append(proxy.depth)

            contenders = {OURS: job, "one request": lambda: (folder / "small.index").version()}
            times = race(contenders, note_depth, runs=3, warm=1)
            chain = summary(
                [after - before for before, after in zip(depths[3::2], depths[4::2], strict=False)]
            )
            yield Row(f"Round trips on S3: {work}", "requests", chain, target=target)
            yield from against(f"On S3 with 20 ms added: {work}", times, {})


def run() -> Iterator[Row]:
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    os.mkdir("server")
    model = transformer()
    with servers.seaweed("weed", Path("server").resolve()) as s3:
        yield from round_trips(s3)
        prefix = f"{s3.folder()}/m"
        bundle.save(prefix, model, storage_options=s3.options)
        times = race(
            contenders(s3, prefix),
            check=lambda name, found: name == OURS and expect_equal(found, model),
            runs=5,
        )
        yield from against("Read 512 MB from S3", times, {"s3fs cat_file": 1.2, "s3fs get_file": 1.2})
        counts = {}
        with servers.Proxy(s3) as proxy:
            for name, read in contenders(proxy, prefix).items():
                proxy.requests.clear()
                read()
                counts[name] = (len(proxy.requests),) * 2
        yield Row(
            "Requests for that read", "requests", counts[OURS], "s3fs get_file", counts["s3fs get_file"]
        )
