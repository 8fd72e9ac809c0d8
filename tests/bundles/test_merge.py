import errno
import os

import numpy as np
import pytest

import bundle
from bundle._formats.bundle.transaction import Transaction
from bundle._storage import resolve
from tests.support.samples import BUNDLE_DTYPES, DATA, assert_same, files, flip, posix_only, random_array
from tests.support.simulated import Simulated

W = np.arange(20.0).reshape(10, 2)


def part(prefix, start, stop, w=W, **whole):
    with bundle.BundleWriter(prefix) as writer:
        writer.add_slice("w", w.shape, np.s_[start:stop], w[start:stop])
        for key, value in whole.items():
            writer.add(key, value)
    return prefix


def test_four_workers_for_every_dtype(here):
    tensors = {name: random_array(np.random.default_rng(0), name, (8, 3)) for name in BUNDLE_DTYPES}
    for worker in range(4):
        with bundle.BundleWriter(f"p{worker}") as writer:
            for key, array in tensors.items():
                writer.add_slice(
                    key, array.shape, np.s_[2 * worker : 2 * worker + 2], array[2 * worker :][:2]
                )
    before = files(here)
    bundle.merge([f"p{worker}" for worker in range(4)], "out/m")
    assert before.items() <= files(here).items() and os.path.samefile(
        "p0" + DATA, "out/m.data-00000-of-00004"
    )
    for key, array in tensors.items():
        assert_same(bundle.open("out/m").lookup_slice(key, np.s_[1:7, 1:]), array[1:7, 1:])


@pytest.mark.parametrize(
    ("second", "error", "message"),
    [
        (lambda: "absent", FileNotFoundError, "absent"),
        (lambda: part("b", 8, 10), bundle.SliceError, r"'w'.*\[6:8, 0:2\].*\Wa\b.*\Wb\b"),
        (
            lambda: part("b", 5, 10),
            bundle.SliceError,
            r"'w'.*\[0:6, 0:2\] in .*\Wa\b overlaps \[5:10, 0:2\] in .*\Wb\b",
        ),
        (
            lambda: part("b", 0, 6, W + 1),
            bundle.SliceError,
            r"\[0:6, 0:2\] of tensor 'w' differs.*\Wa\b.*\Wb\b",
        ),
        (lambda: part("b", 0, 10), bundle.SliceError, r"'w' is whole in .*\Wb\b"),
        (
            lambda: part("b", 6, 10, W.astype(int)),
            bundle.SliceError,
            r"'w' is float64 .*\Wa\b.* int64 .*\Wb\b",
        ),
        (lambda: part("b", 6, 10, np.zeros((11, 2))), bundle.SliceError, r"\(10, 2\).*\(11, 2\)"),
        (lambda: part("b", 6, 10, step=8), bundle.BundleError, r"'step' differs between .*\Wa\b and .*\Wb\b"),
        (lambda: flip(part("b", 6, 10, step=7) + DATA, -1) or "b", bundle.BundleError, "'step' differs"),
        (lambda: os.truncate(part("b", 6, 10) + DATA, 9) or "b", bundle.CorruptError, "tensor 'w'"),
        (lambda: os.remove(part("b", 6, 10) + DATA) or "b", FileNotFoundError, "b" + DATA),
    ],
)
def test_a_refused_merge_changes_nothing(here, second, error, message):
    inputs = [part("a", 0, 6, step=7), second()]
    before = files(here)
    with pytest.raises(error, match=message):
        bundle.merge(inputs, "out/m", move=True)
    assert files(here) == before and not os.path.exists("out")


def test_equal_values_are_kept_once_and_an_empty_input_does_no_harm(here):
    bundle.save("empty", {})
    bundle.merge(["empty", part("a", 0, 6, step=7), part("b", 6, 10, step=7), "a.index"], "m")
    assert_same(bundle.load("m"), {"step": np.array(7), "w": W})
    bundle.merge(["empty"], "nothing")
    assert bundle.load("nothing") == {}


@pytest.mark.parametrize("move", [False, True])
@pytest.mark.parametrize("dest", ["a", "./a", pytest.param("link/a", marks=posix_only)])
def test_in_stages_and_onto_an_input(here, dest, move):
    os.symlink(".", "link") if os.name == "posix" else os.mkdir("link")
    bundle.merge([part("a", 0, 3), part("b", 3, 6)], dest, allow_missing=True, move=move)
    bundle.merge([part("c", 6, 10), "a"], dest, move=move)
    bundle.merge(["a"], dest, move=move)
    assert_same(bundle.load("a"), {"w": W})
    assert len(os.listdir()) == (5 if move else 9)


def test_across_file_systems(here, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", refuse)
    bundle.merge([part("a", 0, 6), part("b", 6, 10)], "m", move=True)
    assert_same(bundle.load("m"), {"w": W})
    assert len(os.listdir()) == 3


def test_saving_over_an_input_does_not_reach_the_merged_bundle(here):
    bundle.merge([part("a", 0, 6), part("b", 6, 10)], "m")
    part("a", 0, 6, W + 1)
    assert_same(bundle.load("m"), {"w": W})


def test_nested_states_are_joined(here):
    bundle.save("a", {"model": {"a": W}, "step": 3})
    bundle.save("b", {"model": {"b": W + 1}, "step": 3})
    bundle.save("flat", {"extra": W})
    bundle.merge(["a", "b", "flat"], "m")
    assert_same(bundle.load("m"), {"model": {"a": W, "b": W + 1}, "step": 3, "extra": W})
    bundle.save("b", {"step": 4})
    with pytest.raises(bundle.BundleError, match=r"\['step'\] differs between .*\Wa\b and .*\Wb\b"):
        bundle.merge(["a", "b"], "m")


def test_none_stands_for_what_another_worker_holds(here):
    bundle.save("a", {"body": W, "head": None})
    bundle.save("b", {"body": None, "head": [W]})
    bundle.merge(["a", "b"], "m")
    assert_same(bundle.load("m"), {"body": W, "head": [W]})
    bundle.save("flat", {"head": W})
    with pytest.raises(bundle.BundleError, match="no place for the tensors 'head'"):
        bundle.merge(["a", "flat"], "m", allow_missing=True, move=True)


def test_an_input_that_is_overwritten_during_the_merge_is_noticed():
    storage = Simulated()
    bundle.save(storage / "a", {"w": np.zeros(2)})
    bundle.save(storage / "m", {"old": np.ones(1)})

    def overwrite(name):
        if name == "clone":
            storage.on_call = lambda _: None
            bundle.save(storage / "a", {"w": np.ones(2)})

    storage.on_call = overwrite
    with pytest.raises(bundle.BundleError, match="changed"):
        bundle.merge([storage / "a"], storage / "m")
    assert list(bundle.load(storage / "m")) == ["old"]


def test_parts_that_leave_a_gap_are_not_committed(here):
    with Transaction(prefix := resolve("m"), durable=False) as transaction:
        with transaction.ticket().part(prefix) as part:
            part.add_region("w", (2,), np.s_[:1], np.ones(1))
            written = part.finish()
        with pytest.raises(bundle.SliceError, match="'w'"):
            transaction.commit_parts([written], None)
    assert os.listdir() == []
