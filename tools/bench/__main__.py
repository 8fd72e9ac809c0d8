"""Run tensorbundle beside its peers, and print ratios: python tools/bench [SUITE...]

Needs the `bench` extra. The s3 suite needs SeaweedFS's `weed`, merging mergekit, and trainers DeepSpeed.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import report
from timing import Row

SUITES = (
    "large", "small", "entries", "halves", "many", "scaling", "growth", "history", "training", "gpu",
    "offline", "merging", "ranks", "trainers", "compression", "s3", "release",
)  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; all by default"
    )
    parser.add_argument("--folder", default=".", help="where to write; it decides which disk is measured")
    parser.add_argument("--page", type=Path, help="update the rows of this page that were run, and its chart")
    parser.add_argument("--rows", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rows:
        found = importlib.import_module(f"suite_{arguments.suites[0]}").run()
        arguments.rows.write_text(json.dumps([asdict(row) for row in found]))
        return
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"unknown suites: {unknown}")
    rows: list[Row] = []
    environment = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3", "JAX_PLATFORMS": "cpu"}
    for suite in arguments.suites or SUITES:
        # A process for each, so that one suite's threads and heap do not weigh on the next.
        with tempfile.TemporaryDirectory(dir=arguments.folder, prefix="bench-") as scratch:
            command = [sys.executable, str(Path(__file__).resolve().parent), suite, "--rows", "rows.json"]
            subprocess.run(command, cwd=scratch, env=environment, check=True, stdout=sys.stderr)
            rows += [Row(**fields) for fields in json.loads(Path(scratch, "rows.json").read_text())]
    print(report.table(rows))
    if arguments.page:
        report.update(arguments.page, rows)


main()
