"""An edit that succeeds has made a model that works. Any other fails with its destination untouched."""

import json
import os
import stat
from pathlib import Path

import numpy as np
import pytest

import bundle
from bundle import ops
from tests.support.models import adapted, logits, pretrained, tiny
from tests.support.oracles import need
from tests.support.samples import assert_same, files, posix_only, python


@pytest.fixture
def models(torch, here):
    for seed, name in enumerate(("a", "b", "base")):
        tiny("llama", seed).save_pretrained(name)


@pytest.fixture
def refused(cli):
    def run(*arguments):
        before, message = files("."), cli(*arguments, exits=1).stderr
        assert files(".") == before
        return message

    return run


def configure(folder, **fields):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_an_overflow_in_place_keeps_the_input(here, refused):
    bundle.save("m", {"a": np.full(2, 1e6), "b": np.full(2, 1e-12), "c": np.ones(2)})
    message = refused("convert", "m", "-o", "m", "--force", "--cast", "float16")
    assert "'a'" in message and "'b'" in message and "'c'" not in message and "--allow-loss" in message


def test_bitsandbytes_codes_in_a_float_container(here, refused):
    for n in "12":
        bundle.save(
            n, {"fc.weight": np.full((4, 1), int(n), "bfloat16"), "fc.weight.absmax": np.ones(1, "f")}
        )
    assert "quantized" in refused("convert", "1", "-o", "out", "--cast", "float16")
    assert "quantized" in refused("average", "1", "2", "-o", "out")
    bundle.save("out", ops.rename("1", {"fc": "net"}))


def test_a_mean_of_inputs_of_which_only_some_have_diverged(here, refused):
    for n, value in enumerate((1.0, 3.0, np.nan)):
        bundle.save(str(n), {"w": np.full(2, value), "mask": np.array([0, -np.inf])})
    assert "'w'" in refused("average", "0", "2", "-o", "out")
    assert_same(bundle.load(ops.average(["0", "1"])), {"w": np.full(2, 2.0), "mask": np.array([0, -np.inf])})


def test_inputs_whose_tokenizers_or_configs_disagree(models, refused, cli):
    configure("b", rms_norm_eps=0.5, transformers_version="0")
    assert "rms_norm_eps" in refused("average", "a", "b", "-o", "out/")
    cli("combine", "a", "b", "--base", "base", "--method", "ties", "-o", "ties/")
    assert pretrained("ties").config.rms_norm_eps == pretrained("base").config.rms_norm_eps
    for name, words in (("a", "xy"), ("base", "yx")):
        vocabulary = {word: row for row, word in enumerate(words)}
        Path(name, "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocabulary}}))
    assert "token" in refused("average", "a", "base", "-o", "out/")


def test_a_soup_named_in_any_order_is_ordinary(here, cli):
    for n in (1, 10, 2):
        bundle.save(f"m{n}", {"w": np.full(1, n * 3.0), "step": n})
    assert not cli("average", "m1", "m10", "m2", "-o", "soup").stderr
    assert_same(bundle.load("soup"), {"w": np.full(1, 13.0), "step": 10})


def test_a_flag_given_twice(here, cli):
    bundle.save("m", {"w": np.ones(1)})
    assert (
        "--cast" in cli("convert", "m", "-o", "n", "--cast", "float16", "--cast", "float32", exits=2).stderr
    )


def test_the_mean_of_adapters_has_the_mean_of_their_updates(torch, models, cli, refused):
    for name in ("x", "y"):
        adapted(pretrained("base"), name, r=2 + (name == "x"))
        cli("convert", "base", "--lora", name, "-o", f"with-{name}/")
    cli("average", "x", "y", "-o", "xy/"), cli("average", "with-x", "with-y", "-o", "mean/")
    theirs = need("peft").PeftModel.from_pretrained(pretrained("base"), "xy")
    torch.testing.assert_close(logits(theirs), logits(pretrained("mean")))
    assert "already" in refused("convert", "with-x", "--lora", "x", "-o", "twice/")


def test_a_fold_with_a_cast_rounds_once_and_brings_the_adapters_template(torch, models, cli):
    pretrained("base").bfloat16().save_pretrained("half")
    wrapped = adapted(pretrained("half").float(), "adapter")
    Path("adapter/chat_template.jinja").write_text("{{ messages }}")
    cli("convert", "half", "--lora", "adapter", "--cast", "float32", "-o", "out/")
    torch.testing.assert_close(pretrained("out").state_dict(), wrapped.merge_and_unload().state_dict())
    assert Path("out/chat_template.jinja").exists()


def test_the_config_follows_the_layers_or_the_write_is_refused(models, cli, refused):
    cli("convert", "a", "--exclude", "model.layers.1.*", "-o", "short/")
    assert pretrained("short").config.num_hidden_layers == 1
    assert "model.norm.weight" in refused("convert", "a", "--exclude", "model.norm.*", "-o", "out/")


def test_a_routing_bias_stays_in_float32(models, cli):
    configure("a", model_type="deepseek_v3")
    bundle.save(
        "a/model.safetensors", {"w": np.ones(1, "f"), "gate.e_score_correction_bias": np.ones(1, "f")}
    )
    cli("convert", "a", "--cast", "bfloat16", "-o", "out/")
    assert sorted(own.dtype.name for own in bundle.open("out").values()) == ["bfloat16", "float32"]


def test_an_edit_in_place_deletes_no_weights_that_it_did_not_read(models, refused):
    bundle.save("a/model.fp16.safetensors", {"other": np.ones(1)})
    assert "model.fp16.safetensors" in refused("convert", "a", "-o", "a", "--force", "--cast", "bfloat16")


def test_zeros_placeholders_are_no_model(here, refused):
    bundle.save("m.pt", {"a.weight": np.ones(0), "b.weight": np.ones(0)})
    assert "ranks' folder" in refused("convert", "m.pt", "-o", "m.safetensors")


@posix_only
def test_only_what_a_model_needs_is_copied_and_no_more_readable(models, cli):
    for name in ("credentials.json", "token.txt", "train.py", "generation_config.json"):
        Path("a", name).write_text("{}")
    os.chmod("a/model.safetensors", 0o600)
    cli("convert", "a", "-o", "out/")
    assert sorted(os.listdir("out")) == ["config.json", "generation_config.json", "model.safetensors"]
    assert stat.S_IMODE(os.stat("out/model.safetensors").st_mode) == 0o600


@posix_only
def test_fifty_sharded_inputs_with_256_open_files(here):
    for n in range(50):
        bundle.save(
            f"m{n}", {f"w{k}": np.full(8, n * 2.0) for k in range(12)}, max_shard_size=64, durable=False
        )
    script = """
import resource, bundle
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
bundle.save("mean", bundle.ops.average([f"m{n}" for n in range(50)]))
"""
    python("-c", script)
    assert bundle.load("mean")["w11"].tolist() == [49] * 8


def test_renames_that_the_class_would_not_know(models, cli, refused):
    assert "query" in refused("convert", "a", "--rename", "q_proj=query", "-o", "out/")
    assert "net." in refused("convert", "a", "--rename", "^model=net", "-o", "a", "--force")
    cli("convert", "a", "--rename", r"^model\.=", "-o", "bare/")
    assert_same(logits(pretrained("bare")), logits(pretrained("a")))


@pytest.mark.parametrize("path", ["a", "a/model.safetensors"])
def test_a_list_for_each_layer_follows_the_layers_that_stay(models, cli, path):
    configure("a", layer_types=["sliding_attention", "full_attention"])
    cli("convert", path, "--exclude", "model.layers.0.*", "--rename", r"s\.1\.=s.0.", "-o", path, "--force")
    assert json.loads(Path("a/config.json").read_text())["layer_types"] == ["full_attention"]


def test_a_variant_that_is_edited_in_place_does_not_stay_behind(torch, here, cli):
    tiny("llama").save_pretrained("m", variant="fp16")
    cli("convert", "m", "--exclude", "model.layers.1.*", "-o", "m", "--force")
    assert [path.name for path in Path("m").glob("*.safetensors")] == ["model.safetensors"]


def test_buffers_that_only_an_old_file_has_do_not_stop_a_soup(torch, here, cli):
    for seed, name in enumerate(("new", "old")):
        tiny("gpt2", seed).save_pretrained(name)
    weights = dict(bundle.open("old")) | {"transformer.h.0.attn.bias": np.ones((1, 1, 4, 4), "f")}
    bundle.save("old/model.safetensors", weights)
    assert not cli("average", "new", "old", "-o", "soup/").stderr and pretrained("soup")


@pytest.mark.parametrize("kind", ["Roberta", "Bert"])
def test_a_classifier_folds_unless_its_pooler_was_never_saved(torch, here, cli, refused, kind):
    library = need("transformers")
    config = getattr(library, f"{kind}Config")(
        vocab_size=40, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    library.AutoModelForMaskedLM.from_config(config).save_pretrained("base")
    classifier = library.AutoModelForSequenceClassification
    expected = logits(adapted(classifier.from_pretrained("base"), "adapter", task_type="SEQ_CLS"))
    if kind == "Bert":
        assert "pooler" in refused("convert", "base", "--lora", "adapter", "-o", "out/")
    else:
        cli("convert", "base", "--lora", "adapter", "-o", "out/")
        torch.testing.assert_close(logits(classifier.from_pretrained("out")), expected)


def test_an_adapters_tokenizer_gives_the_padding_and_must_fit_the_embedding(models, cli, refused):
    classifier = need("transformers").AutoModelForSequenceClassification
    adapted(classifier.from_pretrained("base"), "adapter", task_type="SEQ_CLS")
    Path("adapter/tokenizer_config.json").write_text('{"pad_token": "pad"}')
    Path("adapter/vocab.json").write_text('{"pad": 40}')
    assert "40 rows" in refused("convert", "base", "--lora", "adapter", "-o", "out/")
    Path("adapter/vocab.json").write_text('{"pad": 39}')
    cli("convert", "base", "--lora", "adapter", "-o", "out/")
    assert classifier.from_pretrained("out").config.pad_token_id == 39


def test_an_extracted_classifier_keeps_its_labels(models):
    classifier = need("transformers").AutoModelForSequenceClassification
    labels = {0: "ham", 1: "spam", 2: "eggs"}
    tuned = classifier.from_pretrained("a", id2label=labels, pad_token_id=0)
    tuned.save_pretrained("tuned")
    bundle.save("adapter/", ops.extract_lora("tuned", "base", rank=16))
    bundle.save("out/", ops.fold_lora("base", "adapter"))
    folded, report = classifier.from_pretrained("out", output_loading_info=True)
    assert folded.config.id2label == labels and not any(report.values())


def test_a_name_on_the_hub_works_wherever_a_model_is_named(models, cli, monkeypatch):
    asked = []

    def download(repository, revision, **_):
        asked.append((repository, revision))
        return os.path.abspath(repository.removeprefix("org/"))

    monkeypatch.setattr(need("huggingface_hub"), "snapshot_download", download)
    adapted(tiny("llama"), "adapter")
    for operation in (
        lambda at: ops.average([f"{at}a", f"{at}b"]),
        lambda at: ops.combine([f"{at}a", f"{at}b"], method="ties", base=f"{at}base", density=0.5),
        lambda at: ops.fold_lora(f"{at}base", f"{at}adapter"),
        lambda at: ops.extract_lora(f"{at}a", f"{at}base", rank=2),
    ):
        assert ops.diff(operation("org/"), operation("")).equal
    bundle.warm_start("org/b", model := tiny("llama"))
    assert logits(model).equal(logits(pretrained("b")))
    cli("convert", "org/a@v2", "-o", "out/")
    assert {*asked} == {("org/a", "v2"), *((f"org/{name}", None) for name in ("a", "b", "base", "adapter"))}


@pytest.mark.parametrize("setting", [True, None])
def test_a_head_that_differs_is_never_taken_for_a_tied_one(torch, here, setting):
    for seed, name in enumerate("ab"):
        tiny("gpt2", seed, tie_word_embeddings=False).save_pretrained(name)
        config = json.loads(Path(name, "config.json").read_text())
        del config["tie_word_embeddings"]
        Path(name, "config.json").write_text(
            json.dumps(config | ({"tie_word_embeddings": True} if setting else {}))
        )
    bundle.save(
        "out/", ops.recipe({"merge_method": "linear", "models": ["a", "b"], "parameters": {"weight": 1}})
    )
    heads = [bundle.load(name)["lm_head.weight"] for name in "ab"]
    np.testing.assert_allclose(pretrained("out").lm_head.weight.detach(), np.mean(heads, 0), atol=1e-7)


def test_an_adapter_for_a_weight_that_is_permuted_on_loading_is_refused(torch, here):
    peft_key = "base_model.model.model.layers.0.attention.wq.lora_{}.weight"
    for name, tensors, file, config in (
        (
            "base",
            {"model.layers.0.attention.wq.weight": np.eye(4, 6)},
            "config",
            {"model_type": "mistral_large4"},
        ),
        (
            "adapter",
            {peft_key.format("A"): np.ones((1, 6)), peft_key.format("B"): np.ones((4, 1))},
            "adapter_config",
            {"peft_type": "LORA", "r": 1, "lora_alpha": 1},
        ),
    ):
        bundle.save(f"{name}/{'adapter_' * (name == 'adapter')}model.safetensors", tensors)
        Path(name, f"{file}.json").write_text(json.dumps(config))
    with pytest.raises(bundle.UnsupportedError, match="rearranges"):
        ops.fold_lora("base", "adapter")
