"""The fuzzer's targets, on seeded mutations and on every input with which tools/fuzz.py broke a parser."""

import random
import re

from tests.support import fuzzing
from tests.support.oracles import ROOT


def test_mutations_get_clear_errors(tmp_path):
    rng, messages = random.Random(0), set()
    for seed in fuzzing.seeds(tmp_path):
        for _ in range(40):
            data = bytearray(seed)
            data[rng.randrange(1, len(data))] = rng.randrange(256)
            messages.update(fuzzing.run(bytes(data)))
    for path in ROOT.glob("tests/fixtures/fuzz/*"):
        messages.update(fuzzing.run(path.read_bytes()))
    assert len(messages) > 50
    assert [text for text in messages if not re.search(r"/m\b|/d/|<stream>|merged bundle|distcp", text)] == []
