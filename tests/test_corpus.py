"""Real checkpoints from public repositories."""

import hashlib
import json

import pytest

import bundle
from bundle._core.source import inside
from bundle._state.names import plain_values
from tests.support.oracles import CORPUS, absent, corpus_case, corpus_cases, need

SAMPLES = CORPUS.with_name("samples")


def digest(array):
    if array.dtype == object:
        return hashlib.sha256(b"".join(len(e).to_bytes(8, "little") + e for e in array.flat)).hexdigest()
    return hashlib.sha256(array.tobytes()).hexdigest()


@pytest.mark.parametrize(
    ("kind", "name"), [(k, name) for k in ("tensorflow", "pytorch") for name in corpus_cases(k)]
)
def test_a_case_reads_as_its_framework_read_it(kind, name, tmp_path):
    folder = corpus_case(kind, name)
    expected = json.loads((folder / "expected.json").read_text())
    with bundle.open(folder / expected["path"]) as source:
        assert set(source) == set(expected["tensors"])
        for key, tensor in expected["tensors"].items():
            info = source.info(key)
            assert (info.dtype_name, list(info.shape)) == (tensor["dtype"], tensor["shape"])
            if tensor["sha256"] is None:
                with pytest.raises(FileNotFoundError, match=r"\.data-00001-of-00002"):
                    source[key]
            else:
                assert digest(source[key]) == tensor["sha256"]
        unreadable = {key for key, tensor in expected["tensors"].items() if tensor["sha256"] is None}
        report = bundle.ops.verify(source)
        assert set(report.bad_tensors) == unreadable and not report.problems
        if not unreadable:
            bundle.save(tmp_path / "copy", source, durable=False)
            assert bundle.ops.diff(source, tmp_path / "copy").equal


@pytest.mark.parametrize(
    "name", sorted(path.parent.name for path in SAMPLES.glob("*/expected.json")) or [None]
)
def test_a_sample_of_another_trainer(name):
    folder = SAMPLES / name if name else absent(SAMPLES)
    for module in ("h5py", "msgpack", "tensorstore"):
        need(module)
    expected = json.loads((folder / "expected.json").read_text())
    with bundle.open(folder / expected["path"]) as source:
        found = {
            key: {"dtype": source.info(key).dtype_name, "shape": list(array.shape), "sha256": digest(array)}
            for key, array in source.items()
        }
        assert plain_values(inside(source)).items() >= expected.get("values", {}).items()
    has_layer_names = "weights" in expected and name != "keras2-weights"
    assert found.items() >= expected["weights"].items() if has_layer_names else found == expected["tensors"]
    assert len(found) == len(expected["tensors"]) and bundle.ops.verify(folder / expected["path"]).ok
