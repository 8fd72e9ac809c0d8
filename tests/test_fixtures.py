"""What any release stored opens, whole, in this one."""

import shutil
from pathlib import Path

import pytest

import bundle
from bundle._state.record import LATEST_VERSION
from tests.support.samples import assert_same
from tests.support.stored_state import METRICS, TENSORS_ONLY, every_node


@pytest.mark.parametrize("version", range(1, LATEST_VERSION + 1))
def test_a_stored_version_opens(version, tmp_path):
    folder = Path(__file__).with_name("fixtures") / f"v{version}"
    for name in ("nested", "nested.pt"):
        loaded = bundle.load(folder / name)
        assert_same(loaded, every_node())
        assert loaded["mappings"][0]._metadata == {"": {"version": 2}}
    assert_same(bundle.load(folder / "nested.safetensors"), TENSORS_ONLY)
    assert_same(bundle.load(folder / "graph"), TENSORS_ONLY | {"step": 3})
    with bundle.CheckpointManager(
        shutil.copytree(folder / "steps", tmp_path / "steps"), max_to_keep=1
    ) as manager:
        found = manager.restore()
        assert_same((found.step, found.state, found.metrics), (7, TENSORS_ONLY, METRICS))
        manager.save(8, {})
        assert manager.steps() == [8]
