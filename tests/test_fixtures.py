"""What any release stored opens, whole, in this one."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import bundle
from bundle._state.record import LATEST_VERSION
from tests.support.samples import DATA, assert_same, flip
from tests.support.stored_state import METRICS, TENSORS_ONLY, drifting, every_node, nodes_of_version_2

FIXTURES = Path(__file__).with_name("fixtures")
RELEASES = ["0.2.0", "0.3.0"]
every_release = pytest.mark.parametrize("version", RELEASES)


@pytest.mark.parametrize("version", [*(f"v{n + 1}" for n in range(LATEST_VERSION)), *RELEASES])
def test_a_stored_version_opens(version, tmp_path):
    folder = FIXTURES / version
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


@pytest.mark.parametrize("version", ["v2", *RELEASES])
def test_what_version_2_added_opens(version, tmp_path):
    folder = FIXTURES / version
    assert_same(bundle.load(folder / "later"), nodes_of_version_2())
    assert_same(bundle.load(folder / "later.pt"), nodes_of_version_2() | {"tied": None, "stream": None})
    kinds = bundle.load(folder / "kinds", framework="numpy")
    assert kinds["bytes"] == bytes(1 << 20) and kinds["weak"] == 1 and tuple(kinds["named"][2]) == (2, 3)
    manager = bundle.CheckpointManager(shutil.copytree(folder / "rolled-back", tmp_path / "run"))
    assert manager.restore().step == 4 and manager.steps() == [1, 2, 3, 4, 9]
    assert_same(manager.restore(9).state, TENSORS_ONLY | {"step": 9})

    for file in folder.glob("later.*"):
        shutil.copy(file, tmp_path)
    flip(tmp_path / f"later{DATA}", 200_000)
    assert bundle.open(tmp_path / "later").lookup_slice("tied/1", np.s_[:2]).tolist() == [0, 1]


@every_release
def test_step_notes_the_ranks_entry_and_the_mark_of_a_fold_open(version, tmp_path):
    folder = shutil.copytree(FIXTURES / version, tmp_path / "copy")
    (folder / "rolled-back/checkpoint").unlink()
    assert bundle.CheckpointManager(folder / "rolled-back").restore().step == 4
    with bundle.CheckpointManager(folder / "milestones", max_to_keep=1) as manager:
        manager.save(5, {})
        assert manager.steps() == [2, 5]

    state = bundle.load(folder / "ranks")
    (change,) = state["_TENSORBUNDLE_RANKS"]["changes"]
    assert (state["cursor"].tolist(), change["rank"], change["value"].tolist()) == ([0, 0], 1, [1, 1])

    for name in ("folded", "folded.pt", "folded.safetensors"):
        assert bundle.load(folder / name, framework="numpy")["fc.weight"].tolist() == [[1, 1], [1, 1]]
        with pytest.raises(bundle.BundleError, match="already"):
            bundle.save(tmp_path / "twice", bundle.ops.fold_lora(folder / name, folder / "adapter"))


@every_release
def test_scores_and_a_trainers_checksums(version, tmp_path):
    assert bundle.CheckpointManager(FIXTURES / version / "scored").metrics() == {1: {"score": 0.5}}
    step = shutil.copytree(FIXTURES / version / "checkpoint-1", tmp_path / "step")
    assert bundle.ops.verify(step).ok
    flip(step / "model.safetensors", -1)
    assert not bundle.ops.verify(step).ok


def test_a_summary_tells_of_a_step_that_is_lost_and_a_followers_file_holds_steps(tmp_path, monkeypatch):
    folder = shutil.copytree(FIXTURES / "0.3.0" / "scored", tmp_path / "run")
    monkeypatch.setattr("time.time", lambda: 0)  # The follower's file has not expired then.
    with bundle.CheckpointManager(folder, max_to_keep=1) as manager:
        manager.save(2, {})
        assert manager.steps() == [1, 2]
    folder = shutil.copytree(FIXTURES / "0.3.0" / "steps", tmp_path / "steps")
    (folder / "ckpt-7.index").unlink()
    assert bundle.CheckpointManager(folder).metrics() == {7: METRICS}


def test_the_names_of_variables_in_version_1():
    named = bundle.ops.rename(FIXTURES / "0.3.0/variables", readable=True)
    assert named["net/head/kernel"].tolist() == [[1], [1]]


def test_compression_1_opens(tmp_path):
    folder = FIXTURES / "0.3.0"
    assert_same(bundle.load(folder / "compressed"), drifting(0))
    assert_same(bundle.load(folder / "delta"), drifting(1))
    bundle.save(f"{tmp_path}/model/", bundle.open(folder / "compressed"))
    assert (tmp_path / "model/config.json").read_text() == '{"model_type": "tiny"}'
    for step in (2, 3):
        assert_same(bundle.load(folder / f"deltas/ckpt-{step}"), {"sparse": drifting(step)["sparse"]})


def test_the_note_in_a_trainers_step():
    run = FIXTURES / "0.3.0/trainer"
    assert bundle.CheckpointManager(run).restore().step == 1
    assert bundle.CheckpointManager(run).metrics()[1] == METRICS


def test_the_optimizer_of_a_pipelines_stages(torch):
    model = torch.nn.ParameterDict({name: torch.zeros(2) for name in ("layer0", "layer1")})
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    bundle.load(FIXTURES / "0.3.0/stages", into={"model": model, "optimizer": optimizer})
    assert optimizer.state[model["layer1"]]["momentum_buffer"].tolist() == [2, 2]
    assert model["layer0"].tolist() == [0.5, 0.5] and optimizer.param_groups[0]["lr"] == 0.5
