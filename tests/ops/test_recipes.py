"""Recipes, with mergekit and transformers as oracles."""

import json
import os
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import bundle
from bundle import ops
from bundle.ops._merging.methods import METHODS
from tests.support.models import adapted, logits, pretrained, save_tokenizer
from tests.support.oracles import absent, need, need_installed
from tests.support.samples import assert_same, python, save_sliced

MERGEKIT = """
import json, sys
from mergekit.config import MergeConfiguration
from mergekit.merge import MergeOptions, run_merge
for name, config in json.load(open(sys.argv[1])).items():
    options = MergeOptions(write_model_card=False, quiet=True, lora_merge_cache="folded")
    run_merge(MergeConfiguration.model_validate(config), f"theirs/{name}", options)
"""
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}
SIZES |= {"vocab_size": 40, "num_hidden_layers": 4, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
ARCHITECTURES = {
    "llama": ("AutoModelForCausalLM", SIZES),
    "qwen2": ("AutoModelForCausalLM", SIZES),
    "gemma2": ("AutoModelForCausalLM", SIZES | {"head_dim": 16}),
    "mixtral": ("AutoModelForCausalLM", SIZES | {"num_local_experts": 3}),
    "gpt2": (
        "AutoModelForCausalLM",
        {"n_layer": 4, "n_head": 2, "n_embd": 16, "vocab_size": 40, "n_positions": 16},
    ),
    "bert": ("AutoModelForMaskedLM", SIZES | {"max_position_embeddings": 16}),
    "t5": (
        "AutoModelForSeq2SeqLM",
        {"num_layers": 4, "num_heads": 2, "d_model": 16, "d_kv": 8, "d_ff": 24, "vocab_size": 40},
    ),
}


def save_family(kind="llama", names=("base", "a", "b", "c"), prefix="", **changes):
    """Each is the first, with noise of its own."""
    transformers, torch = need("transformers"), need("torch")
    auto, sizes = ARCHITECTURES[kind]
    for name in names:
        torch.manual_seed(0)
        model = getattr(transformers, auto).from_config(
            transformers.AutoConfig.for_model(kind, **sizes | changes)
        )
        torch.manual_seed(sum(name.encode()))
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += 0.05 * torch.randn_like(parameter)
        model.save_pretrained(prefix + name)


def of(method, *models, base="base", each=None, **shared):
    listed = [
        {"model": name, "parameters": {"weight": 0.4 + at, **(each or {})}} for at, name in enumerate(models)
    ]
    return {"merge_method": method, "models": listed, "parameters": shared, "dtype": "float32"} | (
        {"base_model": base} if base else {}
    )


def span(model, first, stop, **parameters):
    return {"model": model, "layer_range": [first, stop], "parameters": parameters}


def stack(*spans, **more):
    return {"merge_method": "passthrough", "slices": [{"sources": [own]} for own in spans], **more}


def by_filter(**values):
    return [
        {"filter": name, "value": value} if name != "rest" else {"value": value}
        for name, value in values.items()
    ]


HALF = {"density": 0.5}
EXACT = {
    "linear": of("linear", "a", "b", "c", base=None),
    "linear, not normalized": of("linear", "a", "b", "base", normalize=False),
    "passthrough": stack(span("a", 0, 3), span("b", 1, 4, scale=by_filter(o_proj=0, down_proj=0.5, rest=1))),
    "slerp": of("slerp", "a", t=by_filter(self_attn=[0, 0.5, 0.3, 0.7, 1], mlp=[1, 0.5, 0], rest=0.4)),
    "nuslerp": of("nuslerp", "a", "b", base=None),
    "nuslerp of changes": of("nuslerp", "a", "b", nuslerp_flatten=False),
    "nuslerp by columns": of("nuslerp", "a", "b", nuslerp_flatten=False, nuslerp_row_wise=True),
    "multislerp": of("multislerp", "a", "b", "c"),
    "multislerp, no base": of("multislerp", "a", "b", "c", base=None),
    "karcher": of("karcher", "a", "b", "c", base=None),
    "model_stock": of("model_stock", "a", "b", "c"),
    "model_stock by rows": of("model_stock", "a", "b", "c", filter_wise=True),
    "task_arithmetic": of("task_arithmetic", "a", "b", each={"weight": [1, -0.5]}, **{"lambda": 0.7}),
    "ties": of("ties", "a", "b", "c", each={"density": [1, 0.7, 0.1]}, int8_mask=True),
    "ties, rescaled": of("ties", "a", "b", each=HALF, rescale=True, normalize=False),
    "breadcrumbs": of("breadcrumbs", "a", "b", each={"density": 0.8, "gamma": 0.05}),
    "breadcrumbs_ties": of("breadcrumbs_ties", "a", "b", "c", density=0.99, gamma=0.1),
    "dare_ties": of("dare_ties", "a", "b", "c"),
    "della": of("della", "a", "b", "c"),
    "sce": of("sce", "a", "b", "c"),
    "sce, selecting": of("sce", "a", "b", "c", select_topk=0.3),
    "nearswap": of("nearswap", "a", t="2e-2"),
    "ram": of("ram", "a", "b", epsilon=0.03),
    "slices": {
        "merge_method": "ties",
        "base_model": "base",
        "parameters": {"weight": [0.2, 1], "density": 0.6},
        "slices": [
            {
                "sources": [
                    span("base", 0, 3),
                    span("a", 1, 4, weight=by_filter(**{"layers.1.": 3})),
                    span("b", 0, 3),
                ]
            },
            {
                "sources": [span("c", 2, 3), span("a", 0, 1)],
                "base_model": "c",
                "parameters": {"lambda": [2, 3]},
            },
        ],
    },
    "an adapter": of("linear", "a+adapter", "b", base=None),
    "tied and untied": of("linear", "tied", "a", base="a"),
    "untied and tied": of("linear", "a", "tied", base=None),
    "an empty range": stack(span("a", 0, 0), span("b", 0, 4)),
    "half precision": of("linear", "a", "b", base=None) | {"dtype": "bfloat16", "out_dtype": "float32"},
    **{
        kind: of("slerp", f"{kind}-a", base=f"{kind}-base", t=[0.1, 0.9])
        for kind in ("qwen2", "gemma2", "gpt2")
    },
    "mixtral": of(
        "task_arithmetic", "mixtral-a", base="mixtral-base", **{"lambda": by_filter(mlp=[0.2, 0.9])}
    ),
}
RANDOM = {
    name: of(name, "a", "b", each=HALF) for name in ("dare_linear", "dare_ties", "della_linear", "della")
}
TOKENS = {
    "union": of("linear", "a", "b", "c", base="c") | {"tokenizer_source": "union"},
    "of a model": of("task_arithmetic", "a", "b") | {"tokenizer": {"source": "b", "pad_to_multiple_of": 16}},
    "fillers": of("linear", "a", "b", base=None)
    | {
        "tokenizer": {
            "tokens": {
                "only-a": {"source": "a"},
                "t3": {"source": "b", "force": True},
                "<new>": {"source": {"kind": "model_token", "model": "a", "token": "t5"}},
            }
        }
    },
}
OTHERS = {"arcee_fusion": of("arcee_fusion", "a")} | {f"random {name}": own for name, own in RANDOM.items()}
TEMPLATES = {
    name: stack(span("a", 0, 1), chat_template=name)
    for name in ("chatml", "llama3", "alpaca", "mistral", "exaone")
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    need_installed("mergekit")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("recipes"))
        save_family()
        save_family(names=["tied"], tie_word_embeddings=True)
        for kind in ARCHITECTURES:
            save_family(kind, ("base", "a"), f"{kind}-")
        adapted(pretrained("a"), "adapter")
        shared = [f"t{n}" for n in range(36)]
        for name in ("base", "a", "b", "c", "tied"):
            save_tokenizer(name, shared)
        os.mkdir("words")
        for name, tokens in {
            "base": shared,
            "a": [*shared, "only-a", "ab"],
            "b": ["ab", *shared[::-1], "only-b"],
            "c": shared,
        }.items():
            bundle.save(f"words/{name}/", bundle.open(name))
            save_tokenizer(f"words/{name}", tokens)
        for place, recipes in ((".", EXACT | OTHERS | TEMPLATES), ("words", TOKENS)):
            Path(place, "all.json").write_text(json.dumps(recipes))
        python(
            "-c", f"{MERGEKIT}\nimport os\nos.chdir('words'){MERGEKIT}".replace("sys.argv[1]", "'all.json'")
        )
    return folder


@pytest.fixture
def models(made, monkeypatch):
    monkeypatch.chdir(made)


def test_every_method_has_an_oracle():
    assert {own["merge_method"] for own in (EXACT | OTHERS).values()} == set(METHODS)


@pytest.mark.parametrize("name", EXACT)
def test_the_results_are_mergekits(torch, models, tmp_path, name):
    bundle.save(f"{tmp_path}/out/", ops.recipe(EXACT[name]))
    ours, theirs = (pretrained(path) for path in (tmp_path / "out", f"theirs/{name}"))
    # mergekit rounds a sum to the recipe's dtype before it casts it to out_dtype.
    tolerance = 4e-3 if name == "half precision" else 1e-5
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=tolerance, rtol=tolerance)
    assert ours.dtype == torch.float32


def flat(source):
    return np.concatenate([source[key].ravel() for key in sorted(source)])


def test_arcee_fusion_chooses_as_mergekit_does(models):
    ours, theirs = flat(ops.recipe(OTHERS["arcee_fusion"])), flat(bundle.open("theirs/arcee_fusion"))
    assert (abs(ours - theirs) > 1e-5).mean() < 2e-3 < 0.02 < (ours != flat(bundle.open("base"))).mean()


@pytest.mark.parametrize("name", RANDOM)
def test_a_random_method_has_mergekits_distribution(models, name):
    base, tuned = flat(bundle.open("base")), flat(bundle.open("a"))
    first, again, other = (flat(ops.recipe(RANDOM[name], seed=seed)) - base for seed in (1, 1, 2))
    theirs, is_large = flat(bundle.open(f"theirs/random {name}")) - base, abs(tuned - base) > 0.07
    for figure in (np.linalg.norm, lambda d: (d[is_large] != 0).mean(), lambda d: d @ (tuned - base)):
        assert figure(first) == pytest.approx(figure(theirs), rel=0.04)
    assert np.array_equal(first, again) and not np.array_equal(first, other)


@pytest.mark.parametrize("name", TOKENS)
def test_rows_are_aligned_by_token(torch, made, monkeypatch, tmp_path, name):
    monkeypatch.chdir(made / "words")
    bundle.save(f"{tmp_path}/out/", ops.recipe(TOKENS[name]))

    def rows(path):
        model, tokens = pretrained(path), need("transformers").AutoTokenizer.from_pretrained(path).get_vocab()
        table = torch.cat([model.get_input_embeddings().weight, model.lm_head.weight], 1)
        assert model.config.vocab_size == len(table) and sorted(tokens.values()) == list(range(len(tokens)))
        return {token: table[at] for token, at in tokens.items()} | {"padding": table[len(tokens) :]}

    torch.testing.assert_close(rows(tmp_path / "out"), rows(f"theirs/{name}"), atol=1e-5, rtol=1e-5)


def test_rows_of_different_tokens_are_not_merged_by_position(made, monkeypatch, tmp_path):
    monkeypatch.chdir(made / "words")
    with pytest.raises(bundle.BundleError, match="tokenizer_source"):
        bundle.save(f"{tmp_path}/out/", ops.recipe(of("linear", "a", "b", base=None)))


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_named_chat_template_writes_what_mergekits_does(models, tmp_path, name):
    bundle.save(f"{tmp_path}/out/", ops.recipe(TEMPLATES[name]))
    turns = [{"role": role, "content": f"{role} text"} for role in ("system", "user", "assistant", "user")]
    ours, theirs = map(
        need("transformers").AutoTokenizer.from_pretrained, (tmp_path / "out", f"theirs/{name}")
    )
    for chat in (turns, turns[1:], turns[1:3]):
        options = {"tokenize": False, "add_generation_prompt": chat[-1]["role"] == "user"}
        texts = [own.apply_chat_template(chat, **options) for own in (ours, theirs)]
        # Some of mergekit's leave in the line breaks and the indentation of their source.
        assert len({"".join(text.split()) for text in texts}) == 1 and (
            name not in ("chatml", "mistral") or len({*texts}) == 1
        )


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_stack_loads_and_has_the_layers_that_were_asked_for(torch, models, tmp_path, kind):
    spans = span(f"{kind}-a", 0, 3), span(f"{kind}-base", 1, 4)
    recipe = stack(*spans)
    if kind == "t5":
        with pytest.raises(ValueError, match=r"there are 2: .*block.*modules"):
            ops.recipe(recipe)
        recipe = {
            "merge_method": "passthrough",
            "modules": {name: {"slices": recipe["slices"]} for name in ("encoder", "decoder")},
        }
    bundle.save(f"{tmp_path}/out/", ops.recipe(recipe))
    auto = getattr(need("transformers"), ARCHITECTURES[kind][0])
    (ours, report), first, last = (
        auto.from_pretrained(tmp_path / "out", output_loading_info=True),
        *(auto.from_pretrained(f"{kind}-{name}").state_dict() for name in ("a", "base")),
    )
    assert not any(report.values()) and ours.config.num_hidden_layers == 6
    for key, value in ours.state_dict().items():
        if layer := re.search(r"\.(\d)\.", key):
            at = int(layer[1])
            expected = first[key] if at < 3 else last[key.replace(layer[0], f".{at - 2}.", 1)]
            assert torch.equal(value, expected), key
    assert torch.equal(
        ours.get_input_embeddings().weight, auto.from_pretrained(f"{kind}-a").get_input_embeddings().weight
    )
    if kind == "gemma2":
        kinds = json.loads(Path("gemma2-a/config.json").read_text())["layer_types"]
        assert ours.config.layer_types == kinds[:3] + kinds[1:]
    if kind != "t5":
        assert logits(ours).isfinite().all()


RECIPE = """\
# A comment, with an é.
merge_method: slerp
base_model: base
int8_mask: true
_spare: &spare {weight: 1}
slices:
  - sources:
      - &range {model: base, layer_range: [0, 2]}
      - {<<: *range, model: a}
parameters:
  t:
    - {filter: self_attn, value: [0, 1]}
    - value: 5e-1
dtype: bfloat16
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_runs_a_file_and_keeps_it(models, tmp_path, cli, encoding):
    (path := tmp_path / "recipe.yml").write_text(RECIPE, encoding, newline="\r\n")
    shown = cli("combine", "--recipe", path, "-o", f"{tmp_path}/out/", "--dry-run").stdout
    assert re.search(r"layers\.1\.self_attn\.\* \(4\) +base\[1\], a\[1\] +t=1\n", shown)
    assert not (tmp_path / "out").exists()
    cli("combine", "--recipe", path, "-o", f"{tmp_path}/out/")
    key = "model.layers.1.self_attn.q_proj.weight"
    assert_same(bundle.open(tmp_path / "out")[key], bundle.open("a")[key].astype("bfloat16"))
    assert (tmp_path / "out/mergekit_config.yml").read_bytes() == path.read_bytes()
    assert str(pretrained(tmp_path / "out").dtype) == "torch.bfloat16"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("base_model", "base_modle", "nearest is 'base_model'"),
        ("slerp", "slrep", "nearest is 'slerp'"),
        ("  t:", "  wieght:", "nearest is 'weight'"),
        ("self_attn", "self_atn", "matches nothing.*nearest is 'self_attn'"),
        ("    - value: 5e-1\n", "", "needs a value for t"),
        ("[0, 2]", "[0, 5]", "has 4 layers"),
        ("model: a", "model: base", "twice"),
        ("base_model: base", "base_model: b", "must include the base"),
        ("model: a", "model: ./absent", "absent"),
        ("bfloat16", "!!python/object/apply:os.getcwd []", "not valid YAML"),
        ("dtype", "merge_method", "given twice"),
        (
            "# A",
            "a0: &a0 [0, 0]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)) + "#",
            "aliases",
        ),
    ],
    ids=lambda own: own[:20],
)
def test_a_wrong_recipe_is_explained(models, tmp_path, cli, old, new, message):
    (path := tmp_path / "recipe.yml").write_text(RECIPE.replace(old, new), "utf-8")
    assert re.search(
        message,
        cli("combine", "--recipe", path, "-o", f"{tmp_path}/out/", exits=1 if "absent" in new else 2).stderr,
    )
    assert os.listdir(tmp_path) == ["recipe.yml"]


def test_merge_sends_its_user_to_combine(models, tmp_path, cli):
    assert "combine" in cli("merge", "a", "b", "-o", f"{tmp_path}/out/", exits=1).stderr


def test_a_hub_name_is_found_in_its_cache(torch, here):
    path = os.environ.get("DISTILGPT2") or absent("DISTILGPT2")
    result = ops.recipe(stack(span(f"distilbert/distilgpt2@{Path(path).parent.name}", 4, 6)))
    assert_same(result["transformer.h.1.ln_1.bias"], bundle.open(path)["transformer.h.5.ln_1.bias"])


def test_tensors_stay_tied_only_if_they_are_merged_alike(torch, here):
    for name in "ab":
        bundle.save(f"{name}.pt", dict.fromkeys(("x", "y"), torch.full((4,), float(name == "b"))))
    bundle.save("out.pt", ops.recipe(of("slerp", "b.pt", base="a.pt", t=by_filter(x=0, y=1))))
    assert [own.sum() for own in torch.load("out.pt").values()] == [0, 4]


class Pickling(ThreadPoolExecutor):
    def submit(self, *call):
        return super().submit(*pickle.loads(pickle.dumps(call)))


ANY_SHAPE = {name: own for name, own in (EXACT | OTHERS).items() if "models" in own and name != "slerp"}
ANY_SHAPE = {
    n: own for n, own in ANY_SHAPE.items() if {m["model"] for m in own["models"]} <= {"base", *"abc"}
}


@pytest.mark.parametrize("name", ANY_SHAPE)
def test_a_result_does_not_depend_on_how_it_is_stored_or_made(here, monkeypatch, name):
    rng = np.random.default_rng(0)
    os.mkdir("sliced")
    for model in ("base", *"abc"):
        tensors = {
            "w": rng.normal(size=(3, 200, 600)).astype("f4"),
            "long": rng.normal(size=300_000).astype("f4"),
        }
        bundle.save(model, tensors | {"s": np.float32(rng.normal())}, durable=False)
        save_sliced(f"sliced/{model}", bundle.load(model), rng)
    expected = dict(ops.recipe(ANY_SHAPE[name]))
    monkeypatch.chdir("sliced")
    sliced = ops.recipe(ANY_SHAPE[name])
    assert_same(sliced.lookup_slice("w", np.s_[1:, 100:150, 7:9]), expected["w"][1:, 100:150, 7:9])
    with Pickling(2) as pool:
        bundle.save("out", sliced, max_shard_size=300_001, executor=pool, durable=False)
    assert_same(bundle.load("out"), expected)
