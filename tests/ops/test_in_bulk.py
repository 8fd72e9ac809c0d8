"""Small tensors are computed end to end, and half precision by the processor. Neither may change a result."""

import json
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import bundle
from bundle import ops
from bundle._core.floats import converted
from bundle.ops._merging.methods import METHODS
from tests.support.samples import assert_same

HALVES = [np.float16, ml_dtypes.bfloat16]


def models(dtype, count=3):
    rng = np.random.default_rng(0)
    shapes = [tuple(rng.integers(0, 9, rng.integers(3))) for _ in range(150)] + [(300, 200)]
    found = [
        {f"t{n}": rng.normal(size=shape).astype(dtype) for n, shape in enumerate(shapes)}
        for _ in range(count)
    ]
    for at, model in enumerate(found):
        model |= {"mask": np.array([0, -np.inf], dtype), "zeros": np.zeros(5, dtype), "ids": np.arange(4)}
        model |= {"wide": rng.random(7), "tied": (np.arange(40) % 3 * at).astype(dtype)}
    return found


def edits():
    yield "cast", lambda a, *_: ops.cast(a, "bfloat16")
    yield "mean", lambda *inputs: ops.average(inputs, weights=[1, 2, 3])
    yield "cast mean", lambda *inputs: ops.cast(ops.rename(ops.average(inputs), {"^t": "u"}), "float64")
    for name, method in METHODS.items():
        if method.joins:
            has_base, count = (
                method.base != "member" and name != "slerp",
                2 if name == "slerp" else min(2, method.models[1]),
            )
            options = (
                {"density": 0.4} if "density" in method.each else {"t": 0.3} if "t" in method.shared else {}
            )

            def blend(*inputs, name=name, has_base=has_base, count=count, options=options):
                return ops.combine(
                    inputs[-count:], method=name, base=inputs[0] if has_base else None, **options
                )

            yield name, blend


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("edit", dict(edits()).values(), ids=dict(edits()))
def test_a_tensor_is_the_same_alone_and_among_others(here, edit, dtype):
    for at, model in enumerate(models(dtype)):
        bundle.save(f"m{at}", model, durable=False)
    view = edit("m0", "m1", "m2")
    alone = {key: view[key] for key in view}
    bundle.save("out.safetensors", view)
    assert_same([bundle.load(view), bundle.load("out.safetensors")], [alone, dict(sorted(alone.items()))])


@pytest.mark.parametrize(("value", "why"), [(1e9, "overflow"), (1e-12, "too small")])
def test_one_tensors_risk_is_not_lost_among_others(here, value, why):
    (model,) = models(np.float32, 1)
    with pytest.raises(bundle.BundleError, match=f"'odd'.*{why}"):
        bundle.save("m", ops.cast(model | {"odd": np.full(3, value, np.float32)}, "float16"))
    with pytest.raises(bundle.BundleError, match="'zeros' has diverged"):
        bundle.save("m", ops.average([model, model | {"zeros": np.full(5, np.nan, np.float32)}]))


@pytest.mark.parametrize("dtype", HALVES)
def test_conversions_equal_numpys(dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    singles = np.random.default_rng(0).integers(1 << 32, size=1 << 20, dtype=np.uint32)
    singles[::2] &= 0xFFFFF000  # Many of these lie halfway between two results.
    with np.errstate(all="ignore"):
        for values, target in ((every, np.float32), (every, np.float64), (singles.view(np.float32), dtype)):
            ours, theirs = converted(values, target), values.astype(target)
            is_nan = np.isnan(theirs)
            assert ours[~is_nan].tobytes() == theirs[~is_nan].tobytes() and np.isnan(ours[is_nan]).all()


@pytest.mark.parametrize("dtype", HALVES)
def test_a_double_is_rounded_once(dtype):
    steps = np.arange(1, 0x7000, dtype=np.uint16)
    low, high = (own.view(dtype).astype(float) for own in (steps, steps + 1))
    for nudge, expected in ((1 + 1e-12, high), (1 - 1e-12, low)):
        assert np.array_equal(converted((low + high) / 2 * nudge, dtype).astype(float), expected)


@pytest.mark.parametrize("weights", [[1, 1], [1, 1, 1], [1] * 7, [3, 1, 4], [0.5, 0.5, 0.125, 0.25]], ids=str)
@pytest.mark.parametrize("dtype", HALVES)
def test_a_mean_is_within_one_unit_of_the_exact_one(dtype, weights):
    rng, limits = np.random.default_rng(len(weights)), ml_dtypes.finfo(dtype)
    exponents = rng.integers(limits.minexp - 3, limits.maxexp - 1, (len(weights), 3000))
    exponents[:, ::3] = exponents[0, ::3]
    inputs = (rng.uniform(-1.99, 1.99, exponents.shape) * 2.0**exponents).astype(dtype)
    inputs[:, :5] = limits.max
    # The last input cancels the first, as nearly as it can.
    inputs[-1, 1000:] = (-inputs[0, 1000:].astype(float) * weights[0] / weights[-1]).clip(
        -float(limits.max), float(limits.max)
    )
    means = ops.average([{"w": row} for row in inputs], weights=weights)["w"].astype(float)
    for mean, column in zip(means.tolist(), inputs.astype(float).T.tolist(), strict=True):
        exact = sum(Fraction(x) * Fraction(w) for x, w in zip(column, weights, strict=True)) / Fraction(
            sum(weights)
        )
        unit = 2.0 ** (
            max(np.frexp(float(exact))[1] - 1 if exact else limits.minexp, limits.minexp) - limits.nmant
        )
        assert abs(Fraction(mean) - exact) <= unit, column


@pytest.mark.parametrize("dtype", [*HALVES, np.float32, np.float64, np.int32])
def test_the_statistics_of_small_and_large_tensors(here, cli, dtype):
    rng = np.random.default_rng(0)
    tensors = {f"t{size}": (100 * rng.normal(size=size)).astype(dtype) for size in (*range(1, 70), 700_001)}
    for key in ("t9", "t700001") if dtype != np.int32 else ():
        tensors[key][3] = np.nan
    bundle.save("m", tensors)
    rows = json.loads(cli("ls", "m", "--stats", "--json").stdout)["tensors"]
    for key, array in tensors.items():
        finite = (values := array.astype(float))[np.isfinite(values)]
        assert rows[key]["rms"] == pytest.approx(np.sqrt(np.mean(finite**2)), rel=1e-6)
        assert (rows[key]["max_abs"], rows[key]["nonfinite"]) == (abs(finite).max(), len(array) - len(finite))
