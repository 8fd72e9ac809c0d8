import pickle
from collections import OrderedDict, namedtuple
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bundle
from bundle import ops
from bundle._core.dtypes import BY_NAME
from tests.support.samples import assert_same, files, flip, random_array, random_shape, save_sliced
from tests.support.simulated import Simulated

ONE = np.ones(2, np.float32)
seeds = st.integers(0, 2**32)


def every_way(view):
    """A view's tensors: looked up, streamed to a file, and streamed into slices."""
    storage = Simulated()
    bundle.save(storage / "whole", view)
    bundle.save(storage / "sliced", view, max_shard_size=24, split_any_dtype=True)
    return dict(view), bundle.load(storage / "whole"), bundle.load(storage / "sliced")


@given(
    seeds,
    st.sampled_from(["float16", "bfloat16", "float32", "complex64"]),
    st.sampled_from(["mean", "weights", "ema"]),
)
def test_average_equals_numpy_whatever_the_slicing(seed, name, mode):
    rng, storage = np.random.default_rng(seed), Simulated()
    shape, count = random_shape(rng), int(rng.integers(1, 5))
    # Small integers and weights that are powers of two make NumPy's own sums exact.
    inputs = [
        {"w": rng.integers(-64, 64, shape).astype(name), "counts": random_array(rng, "int32", shape)}
        for _ in range(count)
    ]
    for number, tensors in enumerate(inputs):
        save_sliced(storage / str(number), tensors, rng)
    stack = np.stack([tensors["w"] for tensors in inputs]).astype(complex if name == "complex64" else float)
    options = {"mean": {}, "weights": {"weights": 2.0 ** rng.integers(0, 3, count)}, "ema": {"ema": 0.75}}[
        mode
    ]
    weights = options.get("weights", np.ones(count))
    mean = sum(weight * array for weight, array in zip(weights, stack, strict=True)) / weights.sum()
    if mode == "ema":
        mean = stack[0]
        for later in stack[1:]:
            mean = 0.75 * mean + 0.25 * later
    expected = {"w": np.asarray(mean).astype(name), "counts": inputs[-1]["counts"]}
    view = ops.average([bundle.open(storage / str(number)) for number in range(count)], **options)
    for result in every_way(view):
        assert_same(result, expected)
    region = tuple(slice(size // 2, size) for size in shape)
    assert_same(view.lookup_slice("w", region), expected["w"][(*region, ...)])


def test_average_of_large_tensors_on_different_grids(here):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal((900, 1100), np.float32) for _ in range(3)]
    for number, array in enumerate(arrays):
        save_sliced(str(number), {"w": array}, rng)
    bundle.save("2", pickle.loads(pickle.dumps(ops.average(["0", "1", "2"]))))
    assert_same(bundle.load("2"), {"w": np.mean(arrays, 0, np.float64).astype(np.float32)})


def test_average_takes_the_rest_from_the_last_input():
    states = [
        {"w": np.float32(w), "step": np.int64(n), "on": np.array(n > 20), "s": np.array(str(n)), "epoch": n}
        for w, n in ((1, 10), (2, 20), (6, 30))
    ]
    storage = Simulated()
    with pytest.warns(bundle.Notice, match=r"cannot be averaged: 's'$"):
        bundle.save(storage / "m", ops.average(states), allow_loss=True)
    assert_same(bundle.load(storage / "m"), states[-1] | {"w": np.float32(3)})


@pytest.mark.parametrize("value", [np.float16(60000), np.float32(3e38), np.float64(0.1)])
def test_an_average_of_equal_values_is_that_value(value):
    if value.itemsize == np.dtype(np.longdouble).itemsize:
        pytest.skip("this platform has no wider type to sum in")
    assert ops.average([{"w": value}] * 3)["w"] == value


@pytest.mark.parametrize("other", [{"w": ONE, "x": ONE}, {}, {"w": ONE[:1]}, {"w": ONE.astype(float)}])
def test_unlike_inputs_are_refused(other):
    with pytest.raises(bundle.BundleError, match=r"'[wx]'"):
        ops.average([other, {"w": ONE}])


@pytest.mark.parametrize(
    "options",
    [
        {"weights": [1]},
        {"weights": [0, 0]},
        {"weights": [1, np.nan]},
        {"ema": 2},
        {"ema": 0.5, "weights": [1, 1]},
    ],
)
def test_bad_weights_are_refused(options):
    with pytest.raises(ValueError, match=r"weights|ema"):
        ops.average([{"w": ONE}] * 2, **options)


@given(st.integers(0x3F00, 0x4100), st.sampled_from([-1, 0, 1]), st.integers(25, 50))
def test_a_cast_rounds_once(bits, side, exponent):
    low, high = (float(n) for n in np.array([bits, bits + 1], np.uint16).view(ml_dtypes.bfloat16))
    value = (low + high) / 2 + side * 2.0**-exponent
    offset = Fraction(value) - Fraction(low + high) / 2
    expected = low if offset < 0 or (offset == 0 and bits % 2 == 0) else high
    assert ops.cast({"w": np.array(value)}, "bfloat16")["w"] == expected
    assert ops.cast({"w": np.array([-value])}, "bfloat16")["w"] == -expected


@given(seeds, st.sampled_from(["float32", "float64"]))
def test_a_cast_changes_only_floats(seed, target):
    rng = np.random.default_rng(seed)
    tensors = {
        name: random_array(rng, name, random_shape(rng))
        for name in ("bfloat16", "float16", "int8", "bool", "string")
    }
    for name in ("bfloat16", "float16"):  # A NaN's payload may change.
        tensors[name][np.isnan(tensors[name].astype(np.float32))] = 0
    with np.errstate(invalid="ignore"):
        expected = {
            name: array.astype(target) if "float" in name else array for name, array in tensors.items()
        }
    for result in every_way(ops.cast(tensors, target)):
        assert_same(result, expected)


@pytest.mark.parametrize("size", [3, 900_000])
@pytest.mark.parametrize(("target", "result"), [("float16", "inf"), ("float8_e4m3fn", "nan")])
def test_overflow_is_refused(here, target, result, size):
    array = np.zeros(size, np.float32)
    array[[0, 1, -1]] = 1e6, np.inf, -1e6
    bundle.save("m", {"w": array})
    with pytest.raises(bundle.BundleError, match=(reason := f"'w': 2 values overflow {target} to {result}")):
        bundle.save("cast", ops.cast("m", target))
    assert not list(here.glob("*cast*"))
    with pytest.warns(bundle.Notice, match=reason) as notices:
        bundle.save("cast", ops.cast("m", target), allow_loss=True)
    assert len(notices) == 1


def test_select():
    tensors = dict.fromkeys(["a/w", "a/b", "b/w", "x[0]", "x0"], ONE)
    assert list(ops.select(tensors, include=["a/*", "x[0]"], exclude="*/b")) == ["a/w", "x[0]"]
    for options in ({"include": "a"}, {"exclude": ["a/*", "c*"]}):
        with pytest.raises(ValueError, match="matches nothing"):
            ops.select(tensors, **options)


def test_rename():
    tensors = {"l0/w": ONE, "l1/w": ONE + 1}
    assert_same(
        dict(ops.rename(tensors, {r"l(\d)": r"layers.\1", "/": "."})),
        {"layers.0.w": ONE, "layers.1.w": ONE + 1},
    )
    for rules, message in (
        ({r"\d": ""}, "'l0/w' and 'l1/w' would both"),
        ({"z": ""}, "nothing"),
        ({"(": ""}, "not a valid"),
        ({"l0/w": ""}, "reserved"),
    ):
        with pytest.raises(ValueError, match=message):
            ops.rename(tensors, rules)


Pair = namedtuple("Pair", "mu nu")
NESTED = {"model": OrderedDict({"module.fc/w": ONE}), "opt": {0: Pair(ONE, 2), "lr": [0.1]}, "step": 3}


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda s: ops.select(s, include="model/*"), {"model": NESTED["model"]}),
        (
            lambda s: ops.select(s, exclude=["step", "*/mu"]),
            {"model": NESTED["model"], "opt": {0: Pair(None, 2), "lr": [0.1]}},
        ),
        (lambda s: ops.rename(s, {r"module\.": ""}), NESTED | {"model": {"fc/w": ONE}}),
        (
            lambda s: ops.rename(s, {"^opt": "adam"}),
            {"model": NESTED["model"], "adam": NESTED["opt"], "step": 3},
        ),
        (lambda s: ops.rename(s, {"^opt/0": "opt/1"}), NESTED | {"opt": {1: Pair(ONE, 2), "lr": [0.1]}}),
        (lambda s: ops.rename(s, {"^": "run/"}), {"run": NESTED}),
        (lambda s: ops.rename(ops.select(s, include="model/*"), {"^model/": ""}), NESTED["model"]),
    ],
)
def test_edits_keep_nested_state_true(here, edit, expected):
    bundle.save("m", NESTED)
    bundle.save("m", edit("m"))
    assert_same(bundle.load("m"), expected)


def test_a_rename_cannot_bury_a_value():
    for rules in ({"^step": "opt"}, {"^opt/lr": "step"}, {"opt/0/mu": "step"}):
        with pytest.raises(ValueError, match="collide"):
            ops.rename(NESTED, rules)


def test_resharding_and_back(here):
    tensors = {"w": np.arange(600.0).reshape(2, 300), "half": np.ones(600, np.float16), "b": ONE}
    bundle.save("whole/m", tensors)
    with pytest.warns(bundle.Notice, match="TensorFlow could not join.*'half'"):
        bundle.save("m", bundle.open("whole/m"), max_shard_size=1000)
    assert sorted(path.stat().st_size for path in here.glob("m.data*"))[-2:] == [1000, 1200]
    assert len(bundle.open("m").info("w").slices) == 6 and not bundle.open("m").info("half").slices
    bundle.save("back/m", ops.partition("m", {"*": 1}))
    bundle.save("sorted/m", dict(sorted(tensors.items())))
    assert files("back") == files("sorted")


@given(seeds)
def test_diff_equals_numpy(seed):
    rng = np.random.default_rng(seed)
    a = rng.standard_normal(random_shape(rng, least=1))
    b = np.asarray(a + rng.standard_normal(a.shape) * (rng.random(a.shape) < 0.5))
    distance, scale = abs(a - b), np.maximum(abs(a), abs(b))
    found = ops.diff({"w": a}, {"w": b}, atol=0.1, rtol=0.2).tensors["w"]
    assert (found.max_abs, found.max_rel) == (distance.max(), (distance / scale).max())
    assert found.differing == np.sum(distance > 0.1 + 0.2 * scale)


def test_diff_finds_every_kind_of_change():
    odd = np.array([np.nan, np.inf, 1])
    a = {
        "odd": odd,
        "nan": odd,
        "inf": odd,
        "big": np.array(2**62),
        "s": np.array(["a"]),
        "shape": ONE,
        "dtype": ONE,
        "a": ONE,
        "n": 1,
    }
    b = a | {
        "nan": odd[::-1],
        "inf": -odd,
        "big": np.array(2**62 + 1),
        "s": np.array(["b"]),
        "shape": ONE[:1],
        "dtype": ONE.astype(float),
        "n": 2,
    }
    b["b"] = b.pop("a")
    found = ops.diff(a, b, rtol=1e-30)
    assert (found.only_in_a, found.only_in_b, found.values) == (["a"], ["b"], {"n": (1, 2)})
    assert [key for key, tensor in found.tensors.items() if tensor.equal] == ["odd"]
    assert np.isnan(found.tensors["nan"].max_abs) and found.tensors["inf"].max_rel == np.inf
    assert found.tensors["big"].max_abs == 1 and ops.diff(a, a).equal and not found.equal


def test_python_numbers_stored_as_tensors_are_neither_cast_nor_averaged(here):
    for name, rate in (("a", 1.0), ("b", 1e-9)):
        bundle.save(name, {"w": ONE, "rate": rate}, object_graph=True)
    bundle.save("m", ops.cast(ops.average(["a", "b"]), "float16"))
    assert_same(bundle.load("m"), {"w": ONE.astype(np.float16), "rate": 1e-9})


@pytest.mark.parametrize("name", ["m", "m.pt", "m.safetensors"])
def test_small_tensors_compare_and_average_together_as_they_do_alone(here, name):
    rng = np.random.default_rng(0)
    kinds = rng.choice(["float32", "float16", "bfloat16", "float64"], 300)
    forms = {
        f"k{at}": (str(kind), tuple(rng.integers(0, 4, rng.integers(3)))) for at, kind in enumerate(kinds)
    }
    for folder in "ab":
        state = {
            key: np.asarray(rng.integers(0, 2, shape)).astype(BY_NAME[kind].numpy)
            for key, (kind, shape) in forms.items()
        }
        bundle.save(f"{folder}/{name}", state)
    a, b = (dict(bundle.open(f"{folder}/{name}")) for folder in "ab")
    found = ops.diff(f"a/{name}", f"b/{name}").tensors
    assert {key: found[key].differing for key in a} == {key: np.sum(a[key] != b[key]) for key in a}
    means = bundle.load(ops.average([f"a/{name}", f"b/{name}"]), framework="numpy")
    assert_same(means, {key: np.asarray((a[key] + b[key]) / 2, a[key].dtype) for key in means})
    assert means.keys() == a.keys()


def test_damage_in_one_small_tensor_stops_a_diff_and_an_average(here):
    bundle.save("m", {key: np.ones(4) for key in "abc"})
    flip("m.data-00000-of-00001", 40)
    for use in (lambda: ops.diff("m", "m"), lambda: bundle.load(ops.average(["m", "m"]))):
        with pytest.raises(bundle.CorruptError, match="'b'"):
            use()
