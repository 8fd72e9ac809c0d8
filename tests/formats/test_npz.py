"""NumPy's .npz files, in both directions."""

from pathlib import Path

import numpy as np
import pytest

import bundle
from bundle import ops
from tests.support.samples import assert_same, flip

GRID = np.random.default_rng(0).random((400, 300), np.float32)
PLAIN = {
    "a/b": GRID,
    "scalar": np.array(2.5),
    "mask": GRID[0] > 0.5,
    "none": np.zeros((0, 3), np.float16),
    "é": GRID[:2] * 1j,
}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_numpys_files(here, save):
    odd = {"fortran": np.asfortranarray(GRID), "big": GRID.astype(">f4"), "text": np.array(["é", "b"])}
    save("m.npz", **PLAIN, **odd, pickled=np.array({"a": 1}), half=np.ones(2, "bfloat16"))
    with pytest.warns(bundle.Notice, match="pickled objects"):
        found = bundle.load("m.npz")
    assert found.pop("half").view("bfloat16").tolist() == [1, 1]
    assert_same(found, PLAIN | {"fortran": GRID, "big": GRID, "text": np.array(["é".encode(), b"b"], object)})
    bundle.save("copy", ops.select(bundle.open("m.npz"), exclude=["pickled", "half"]))
    assert_same(bundle.load("copy"), found)


def test_numpy_reads_ours(here):
    bundle.save("m.npz", PLAIN)
    assert_same(dict(np.load("m.npz")), PLAIN)
    with pytest.raises(bundle.UnsupportedError, match="bfloat16"):
        bundle.save("m.npz", {"w": np.ones(2, "bfloat16")})


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_no_flipped_bit_gives_other_values(here, save):
    state = {"w": np.arange(6, dtype=np.int16).reshape(2, 3), "v": np.ones(1)}
    save("m.npz", **state)
    for position in range(Path("m.npz").stat().st_size):
        flip("m.npz", position, position % 8)
        try:
            assert_same(bundle.load("m.npz"), state)
        except bundle.BundleError:
            pass
        finally:
            flip("m.npz", position, position % 8)


def test_inflation_is_bounded(here, monkeypatch):
    for module in ("_core.tensors", "_transfer.stored"):
        monkeypatch.setattr(f"bundle.{module}.SHARING_ALLOWANCE", 1000)
    (
        np.savez_compressed("sparse.npz", w=GRID * (GRID > 0.995)),
        np.savez_compressed("bomb.npz", w=np.zeros(1 << 20)),
    )
    assert GRID.nbytes > 40 * Path("sparse.npz").stat().st_size and bundle.load("sparse.npz")["w"].any()
    monkeypatch.setattr("bundle._formats.npz.reader.NpzTensors._max_inflation", 500)
    with pytest.raises(bundle.UnsupportedError, match="past the limit"):
        bundle.load("bomb.npz")
