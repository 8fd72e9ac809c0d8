"""Reading from a real S3 server on loopback."""

import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from models import transformer
from timing import OURS, Row, against, expect_equal, race

import bundle

sys.path.append(str(Path(__file__).resolve().parents[2]))
from tests.support import servers

DATA = ".data-00000-of-00001"


def contenders(s3: servers.S3, prefix: str) -> dict[str, Callable[[], Any]]:
    return {
        OURS: lambda: bundle.load(prefix, storage_options=s3.options),
        "s3fs cat_file": lambda: s3.filesystem.cat_file(prefix + DATA),
        "s3fs get_file": lambda: s3.filesystem.get_file(prefix + DATA, "download"),
    }


def run() -> Iterator[Row]:
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    os.mkdir("server")
    model = transformer()
    with servers.seaweed("weed", Path("server").resolve()) as s3:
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
