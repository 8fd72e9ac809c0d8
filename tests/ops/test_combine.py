"""`combine`, `map`, `concat` and their notices, with mergekit and the definitions as oracles."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bundle
from bundle import ops
from tests.support.models import pretrained, tiny
from tests.support.oracles import need, need_installed
from tests.support.samples import assert_same, python, save_sliced

MERGEKIT = """
import json, sys
from mergekit.config import MergeConfiguration
from mergekit.merge import MergeOptions, run_merge
for name, config in json.loads(sys.argv[1]).items():
    options = MergeOptions(copy_tokenizer=False, write_model_card=False, quiet=True)
    run_merge(MergeConfiguration.model_validate(config), name, options)
"""
METHODS = {
    "task_arithmetic": {"weights": [1, -0.5], "scale": 0.7},
    "ties": {"weights": [1, 3], "density": 0.25},
    "dare_linear": {"weights": [1, 2], "density": 0.5, "seed": 3},
    "dare_ties": {"weights": [1, 2], "density": 0.5},
    "slerp": {"t": 0.3},
}


def combined(method, models=("a", "b"), **changes):
    base = {} if method == "slerp" else {"base": "base"}
    return ops.combine(list(models), method=method, **base | METHODS[method] | changes)


def test_the_results_are_mergekits(torch, here):
    need_installed("mergekit")
    for seed, name in enumerate(("base", "a", "b")):
        model = tiny("llama", seed)
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter)
        model.save_pretrained(name)
    configs = {}
    for method, options in METHODS.items():
        is_dare = method.startswith("dare")  # Its masks are its own, so only a density of 1 compares.
        shared = {"lambda": options.get("scale", 1), "density": 1 if is_dare else options.get("density", 1)}
        weights = zip("ab", options.get("weights", (1, 1)), strict=True)
        configs[f"theirs-{method}"] = {
            "merge_method": method,
            "base_model": "a" if method == "slerp" else "base",
            "dtype": "float32",
            "parameters": shared | {"t": 0.3, "normalize": method == "ties", "rescale": False},
            "models": [{"model": name, "parameters": {"weight": weight}} for name, weight in weights],
        }
        bundle.save(f"{method}/", combined(method, **{"density": 1} if is_dare else {}))
    python("-c", MERGEKIT, json.dumps(configs))
    for method in METHODS:
        ours, theirs = (pretrained(name).state_dict() for name in (method, f"theirs-{method}"))
        torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)


def save_models(shape=(700, 600), dtype=np.float32):
    rng = np.random.default_rng(0)
    models = {
        name: {"w": rng.normal(size=shape).astype(dtype), "b": rng.normal(size=3)}
        for name in ("base", "a", "b")
    }
    for name, model in models.items():
        bundle.save(name, model, durable=False)
        save_sliced(f"sliced/{name}", model, rng)
    return [model["w"].astype(float) for model in models.values()]


def test_a_result_does_not_depend_on_how_it_is_stored_or_made(here):
    save_models()
    with ThreadPoolExecutor(2) as pool:
        for method in METHODS:
            expected = dict(combined(method))
            sliced = combined(method, ("sliced/a", "sliced/b"))
            assert_same(sliced.lookup_slice("w", np.s_[300:600, 7:9]), expected["w"][300:600, 7:9])
            bundle.save("out", sliced, max_shard_size=300_001, executor=pool, durable=False)
            assert_same(bundle.load("out"), expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_ties_keeps_its_density_where_many_values_are_equal(here, dtype):
    tuned = np.random.default_rng(0).integers(1, 6, (700, 600)).astype(dtype)
    bundle.save("base", {"w": np.zeros_like(tuned)}), bundle.save("a", {"w": tuned})
    merged = ops.combine(["a"], method="ties", base="base", density=0.25)["w"]
    kept = merged != 0
    assert kept.mean() == pytest.approx(0.25, abs=0.002) and tuned[kept].min() >= tuned[~kept].max()
    assert_same(merged[kept], tuned[kept])


def test_dare_drops_at_random_and_rescales(here):
    base, a, _ = save_models(dtype=float)
    results = [combined("dare_linear", "a", weights=[1], density=0.25, seed=seed)["w"] for seed in (0, 1)]
    kept, other = (result != base for result in results)
    assert abs(kept.mean() - 0.25) < 0.005 and abs((kept & other).mean() - 0.0625) < 0.005
    np.testing.assert_allclose(
        results[0], base + kept * (a - base) * abs(a - base).sum() / abs(kept * (a - base)).sum()
    )


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("slerp", {"base": "base"}),
        ("ties", {"seed": 1}),
        ("ties", {"weights": [1, -1]}),
        ("dare_ties", {"density": 0}),
    ],
)
def test_a_bad_option_is_an_error(here, method, changes):
    save_models((1,))
    with pytest.raises(ValueError, match=next(iter(changes)).removesuffix("s")):
        combined(method, **changes)


def test_the_verbs_refuse_before_writing_and_cast_once(here, cli):
    for name, dtype in (("base", "f2"), ("a", "f4"), ("b", "f8")):
        bundle.save(name, {"w": np.full(2, len(name), dtype)})
    before = os.listdir()
    for verb in (["average", "a", "b"], ["combine", "a", "b", "--base", "base", "--method", "ties"]):
        assert "--cast" in cli(*verb, "-o", "out", exits=1).stderr
        assert "would write" in cli(*verb, "-o", "out", "--cast", "float16", "--dry-run").stdout
        assert os.listdir() == before
    cli(*verb, "-o", "out", "--cast", "float16", "--rename", "w=v")
    assert_same(bundle.load("out"), {"v": np.ones(2, "f2")})


def test_the_newest_steps_of_a_run(here, cli):
    with bundle.CheckpointManager("run") as manager:
        for step in (8, 9, 10):
            manager.save(step, {"w": np.full(2, float(step)), "step": step})
    cli("average", "run", "--last", 2, "-o", "out")
    assert_same(bundle.load("out"), {"w": np.full(2, 9.5), "step": 10})
    assert "fewer than 4" in cli("average", "run", "--last", 4, "-o", "more", exits=1).stderr


def test_map(here):
    _, a, b = save_models()
    sizes = []

    def gap(key, first, second):
        sizes.append(first.size)
        return first.astype(float) - second

    bundle.save("out", ops.map(gap, "a", "b", include="w", elementwise=True))
    assert_same(bundle.load("out"), {"w": (a - b).astype("f4"), "b": bundle.open("b")["b"]})
    assert max(sizes) < a.size
    transposed = ops.map(lambda _, w: w.T, "a", info=lambda _, own: ("float64", own.shape[::-1]))
    assert_same(transposed.lookup_slice("w", np.s_[3:5]), a.T[3:5])
    with pytest.raises((ValueError, bundle.BundleError), match=r"'w'.*600, 700"):
        bundle.save("bad", ops.map(lambda _, w: w.T, "a"))
    assert not any("bad" in name for name in os.listdir())


def test_rank_files_of_any_format_are_joined(here, cli):
    whole = np.random.default_rng(0).random((600, 900), np.float32)
    names = ["r1", "r2.pt", "r10.safetensors"]
    for name, rows, columns in zip(names, np.split(whole, [1, 500]), np.split(whole, 3, 1), strict=True):
        bundle.save(name, {"q": rows, "o": columns, "norm": np.ones(2), f"own/{name}": np.ones(1)})
    cli("merge", *names, "--concat", "q=0", "--concat", "o=-1", "-o", "m.safetensors")
    found = bundle.load("m.safetensors")
    assert len(found) == 6 and np.array_equal(found["q"], whole) and np.array_equal(found["o"], whole)
    assert "'o'" in cli("merge", *names, "--concat", "q=0", "-o", "bad.pt", exits=1).stderr
    cli("convert", "r2.pt", "-o", "r2"), cli("convert", "r10.safetensors", "-o", "r10")
    flags = "--concat", "q=0", "--concat", "o=-1", "-o", "bad.pt"
    assert "sorted as text" in cli("merge", "r1", "r10", "r2", *flags, exits=1).stderr
    bundle.merge(["r1", "r1"], "one.pt")
    assert ops.diff("r1", "one.pt").equal


@pytest.mark.parametrize(
    ("make", "word"),
    [
        (
            lambda n: {"a.weight": np.full((4, 4), n, np.int8), "a.weight_scale": np.full(4, n + 1.0)},
            "quantized",
        ),
        (lambda n: {"a.lora_A.weight": np.full((1, 2), n * 1.0), "a.lora_B.weight": np.ones((2, 1))}, "LoRA"),
        (lambda n: {"w": np.ones(2), "ids": np.full(2, n)}, "differ.*ids"),
    ],
)
def test_a_mean_that_would_be_useless_is_refused(here, make, word):
    mean = ops.average([make(0), make(1)])
    with pytest.raises(bundle.BundleError, match=word):
        bundle.save("m", mean)
    with pytest.raises(bundle.BundleError, match=word):
        bundle.load(mean)
    assert not list(here.iterdir())
    with pytest.warns(bundle.Notice, match=word):
        bundle.save("m", mean, allow_loss=True)


def test_a_mean_of_steps_takes_their_bookkeeping_from_the_newest(torch, here):
    def step(n):
        return {
            "w": np.full(2, n * 1.0),
            f"score{n}": np.float32(n),
            "rng": torch.Generator().manual_seed(n).get_state(),
            "mask": np.array([n > 1, True]),
            "iterator": np.array([bytes([n])], bundle._core.dtypes.BY_NAME["variant"].numpy),
        }

    bundle.save("m", ops.average([step(1), step(3)]))
    assert_same(bundle.load("m"), step(3) | {"w": np.full(2, 2.0)})


def test_what_an_edit_must_leave_alone(torch, here, cli):
    model = torch.nn.Linear(1, 1)
    model(torch.ones(1)).backward()
    (optimizer := torch.optim.Adam(model.parameters())).step()
    optimizer.state[model.weight]["step"] += 2048
    bundle.save("m", {"model": model, "optimizer": optimizer, "tiny": np.full(9, 1e-9)})
    assert "become 0" in cli("convert", "m", "-o", "half", "--cast", "float16", exits=1).stderr
    cli("convert", "m", "-o", "half", "--cast", "float16", "--exclude", "tiny")
    assert bundle.load("half")["optimizer"]["state"][0]["step"] == 2049

    table = "table/.ATTRIBUTES/table-"
    tables = [
        {f"{table}keys": np.array(keys), f"{table}values": np.array(keys, float)} for keys in ([1, 2], [2, 1])
    ]
    with pytest.warns(bundle.Notice, match="table-values"):
        bundle.save("tables", ops.average(tables), allow_loss=True)
    assert_same(bundle.load("tables"), tables[1])

    safetensors = need("safetensors.numpy")
    safetensors.save_file({"w": np.ones(2)}, "a.safetensors", {"sshs_model_hash": "ab12", "author": "me"})
    cli("convert", "a.safetensors", "-o", "b.safetensors", "--cast", "float16")
    metadata = need("safetensors").safe_open("b.safetensors", "numpy").metadata()
    assert metadata["author"] == "me" and "sshs_model_hash" not in metadata


def test_a_flag_and_a_recipe_mean_the_same(here):
    for seed, name in enumerate(("base", "a", "b")):
        bundle.save(f"{name}/model.safetensors", {"w": np.random.default_rng(seed).normal(size=(40, 9))})
    for method in ("dare_ties", "dare_linear", "ties"):
        parameters = {"weight": 1, "density": 0.5}
        recipe = {
            "merge_method": method,
            "base_model": "base",
            "models": ["a", "b"],
            "parameters": parameters,
        }
        by_flags = ops.combine(["a", "b"], method=method, base="base", density=0.5)
        np.testing.assert_allclose(by_flags["w"], ops.recipe(recipe)["w"])


def test_fine_tunes_with_different_heads_blend(torch, here, cli):
    transformers = need("transformers")
    sizes = {"vocab_size": 16, "dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 2}
    kind, models = transformers.DistilBertForSequenceClassification, {}
    for name, labels in {"mood": ["sad", "glad"], "topic": ["art", "law"], "stars": [*"123"]}.items():
        models[name] = kind(transformers.DistilBertConfig(**sizes, id2label=dict(enumerate(labels))))
        models[name].save_pretrained(name)
    cli("average", *models, "-o", "refused/", exits=1)
    cli("average", *models, "--rest-from", "topic", "--cast", "fp32", "-o", "soup/")
    soup, states = kind.from_pretrained("soup"), [model.state_dict() for model in models.values()]
    assert soup.config.id2label == {0: "art", 1: "law"}
    for key, value in soup.state_dict().items():
        wanted = states[1][key] if "classifier" in key else sum(state[key] for state in states) / 3
        torch.testing.assert_close(value, wanted)
