"""Fuzz the parsers for a bounded time under a memory cap. Needs atheris.

An input that crashes is saved in tests/fixtures/fuzz, where the tests replay it.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import atheris

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT))

with atheris.instrument_imports(include=["bundle"]):
    from tests.support import fuzzing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=Path, help="more small checkpoint files to start from")
    parser.add_argument("--seconds", type=int, default=300)
    parser.add_argument("--memory-mb", type=int, default=2048)
    parser.add_argument("--target", choices=fuzzing.TARGETS, help="start only from this kind of input")
    arguments = parser.parse_args()
    findings = ROOT / "tests" / "fixtures" / "fuzz"
    findings.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Path(scratch, "corpus")
        corpus.mkdir()
        for number, seed in enumerate(fuzzing.seeds(scratch, arguments.seeds)):
            if arguments.target in (None, fuzzing.TARGETS[seed[0]]):
                (corpus / str(number)).write_bytes(seed)
        limits = [
            f"-max_total_time={arguments.seconds}",
            f"-rss_limit_mb={arguments.memory_mb}",
            "-timeout=30",
        ]
        atheris.Setup(
            [sys.argv[0], str(corpus), f"-artifact_prefix={findings}/", "-max_len=8192", *limits], fuzzing.run
        )
        atheris.Fuzz()


if __name__ == "__main__":
    main()
