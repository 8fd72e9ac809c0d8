"""Fuzz the parsers for a bounded time under a memory cap. Needs atheris.

An input that crashes is saved in tests/fixtures/fuzz, where the tests replay it.
"""

import argparse
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import atheris

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT))

with atheris.instrument_imports(include=["bundle"]):
    import cramjam
    import numpy as np

    import bundle
    import bundle._api.saving
    import bundle._api.sniffing
    import bundle.ops
    import bundle.pytorch
    from bundle._state.record import RECORD_KEY
    from bundle._storage import resolve
    from bundle._table import MAGIC, Table
    from tests.support import fuzzing, samples


def seeds_from(path: Path) -> Iterator[bytes]:
    data = path.read_bytes()
    if data.endswith(MAGIC):
        fields = [part for pair in Table(resolve(path).open()).records().items() for part in pair]
        if path.suffix != ".index":
            yield fuzzing.pack("v1", fields)
            return
        yield fuzzing.pack("index", [Path(str(path.with_suffix("")) + samples.DATA).read_bytes(), *fields])
        yield fuzzing.pack("snappy", [bytes(cramjam.snappy.compress_raw(data[: -48 - 40]))])
        if RECORD_KEY in (source := bundle.open(path)):
            yield fuzzing.pack("record", [source[RECORD_KEY].item().replace(b"model/w", b"w")])
    elif zipfile.is_zipfile(path):
        archive = zipfile.ZipFile(path)
        records = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
        yield fuzzing.pack("zip", [records.get(name, b"") for name in fuzzing.RECORDS])
    yield fuzzing.pack("state file" if path.name == "checkpoint" else "file", [data])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=Path, help="more small checkpoint files to start from")
    parser.add_argument("--seconds", type=int, default=300)
    parser.add_argument("--memory-mb", type=int, default=2048)
    arguments = parser.parse_args()
    findings = ROOT / "tests" / "fixtures" / "fuzz"
    findings.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        rng, corpus = np.random.default_rng(0), Path(scratch, "corpus")
        tensors = {name: samples.random_array(rng, name, (2, 2)) for name in ("float32", "string", "variant")}
        samples.save_sliced(f"{scratch}/sliced", tensors, rng)
        paths = [Path(scratch, "sliced.index"), *findings.parent.glob("v*/**/*"), *arguments.seeds]
        corpus.mkdir()
        for number, seed in enumerate(seed for path in paths if path.is_file() for seed in seeds_from(path)):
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
