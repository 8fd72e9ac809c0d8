"""Model folders that transformers writes, and ours in transformers."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import bundle
from tests.support.models import adapted, logits, pretrained, tiny
from tests.support.oracles import absent, need
from tests.support.samples import assert_same, files, python
from tests.support.simulated import Simulated

LAYOUTS = ["safetensors", "sharded safetensors", "bin", "sharded bin"]


def write(folder, layout, seed=0):
    torch, model = need("torch"), tiny("llama", seed)
    model.save_pretrained(folder, max_shard_size="12KB" if layout == "sharded safetensors" else "1GB")
    Path(folder, "tokenizer.json").write_text("{}")
    state = model.state_dict()
    if layout.endswith("bin"):  # transformers no longer writes these.
        os.remove(f"{folder}/model.safetensors")
    if layout == "bin":
        torch.save(state, f"{folder}/pytorch_model.bin")
    if layout == "sharded bin":
        names = {key: f"pytorch_model-0000{at % 2 + 1}-of-00002.bin" for at, key in enumerate(state)}
        for name in set(names.values()):
            torch.save({key: state[key] for key in state if names[key] == name}, f"{folder}/{name}")
        Path(folder, "pytorch_model.bin.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": names})
        )
    return model


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_read_and_written(torch, here, cli, layout):
    model = write("in", layout)
    assert_same(bundle.load("in", into=tiny("llama", 1)).state_dict(), model.state_dict())
    assert "OK, 21 tensors" in cli("verify", "in").stdout
    cli("convert", "in", "-o", "out/", "--cast", "bfloat16", "--max-shard-size", "8KB")
    assert_same(pretrained("out").state_dict(), model.bfloat16().state_dict())
    assert {"tokenizer.json", "generation_config.json", "model.safetensors.index.json"} < set(
        os.listdir("out")
    )


@pytest.mark.parametrize("size", ["8KB", "1GB"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_stale_weights_outlive_an_update(torch, here, cli, layout, size):
    write("old", layout)
    model = write("new", "safetensors", seed=1)
    before = files("old")
    assert "--force" in cli("convert", "new", "-o", "old", exits=1).stderr and files("old") == before
    cli("convert", "new", "-o", "old", "--force", "--max-shard-size", size)
    assert_same(pretrained("old").state_dict(), model.state_dict())
    assert sum(map(len, files("old").values())) < 1.2 * sum(map(len, files("new").values()))


@pytest.mark.parametrize("size", [None, 8000])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_kill_leaves_the_old_model_or_the_new(torch, here, layout, size):
    states = [
        write(name, own, seed).state_dict()
        for seed, (name, own) in enumerate({"old": layout, "new": "bin"}.items())
    ]
    storage, images = Simulated({f"/d/{name}": data for name, data in files("old").items()}), {}

    def record(_):
        for image in (storage.image(), *storage.crash_images()):
            images[frozenset(item for item in image.items() if not item[0].startswith("/d/."))] = image

    storage.on_call = record
    bundle.save(storage / "d/", bundle.open("new"), max_shard_size=size)
    record(None)
    seen = set()
    for image in images.values():
        found = bundle.load(Simulated(image) / "d", framework="torch")
        (which,) = [
            at
            for at, state in enumerate(states)
            if all(map(torch.equal, state.values(), map(found.get, state)))
        ]
        seen.add(which)
    assert seen == {0, 1}


@pytest.mark.parametrize("layout", ["sharded safetensors", "sharded bin"])
@pytest.mark.parametrize("omitted", ["a tensor", "a shard", "everything"])
def test_what_an_index_omits_is_never_lost(torch, here, cli, layout, omitted):
    model, (index,) = write("m", layout), Path("m").glob("*.index.json")
    names = json.loads(index.read_text())["weight_map"]
    first, *_ = names
    kept = {
        "a tensor": {key: name for key, name in names.items() if key != first},
        "a shard": {key: name for key, name in names.items() if name != names[first]},
    }.get(omitted, {})
    index.write_text(json.dumps({"weight_map": kept}))
    before, message = files("m"), cli("convert", "m", "-o", "m", "--force", exits=int(not kept)).stderr
    if kept:
        assert "omits" in message
        assert_same(pretrained("m").state_dict(), model.state_dict())
    else:
        assert "names no tensor" in message and files("m") == before


@pytest.mark.parametrize(
    "name", ["../x.safetensors", "/x.safetensors", "a\\..\\x.safetensors", "C:x.safetensors"]
)
def test_an_index_cannot_reach_outside_its_folder(here, name):
    bundle.save("x.safetensors", {"w": np.ones(1)})
    os.mkdir("m")
    Path("m/model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": name}}))
    with pytest.raises(bundle.CorruptError, match="beside the index"):
        bundle.load("m")


def test_a_part_of_a_model_says_so(torch, here, cli):
    write("m", "sharded safetensors")
    first, second, *_ = sorted(Path("m").glob("model-*"))
    assert "only one shard of" in cli("convert", first, "-o", "out/", exits=1).stderr
    with pytest.warns(bundle.Notice, match="only shard 1 of"):
        bundle.load(first)
    second.unlink()
    assert second.name in cli("verify", "m", exits=1).stdout
    os.remove("m/model.safetensors.index.json")
    assert "index.json is missing" in cli("ls", "m", exits=1).stderr


def test_verify_checks_every_checkpoint_in_a_trainers_folder(torch, here, cli):
    write("m", "safetensors")
    torch.save({"state": torch.ones(100)}, "m/optimizer.pt")
    Path("m/weights.gguf").write_bytes(b"GGUF")
    assert "weights.gguf" in cli("verify", "m").stdout
    os.truncate("m/optimizer.pt", 300)
    assert "optimizer.pt" in cli("verify", "m", exits=1).stdout


def test_an_adapter_is_a_model_folder_of_its_own(torch, here, cli):
    write("base", "safetensors")
    wrapped = adapted(tiny("llama"), "adapter")
    cli("convert", "adapter", "-o", "copy/")
    assert_same(logits(need("peft").PeftModel.from_pretrained(tiny("llama"), "copy")), logits(wrapped))
    assert (
        "holds an adapter"
        in cli("convert", "base", "--lora", "copy", "-o", "copy", "--force", exits=1).stderr
    )


def test_any_other_folder_gets_a_bundle_beside_it(here, cli):
    bundle.save("in", {"w": np.ones(1)})
    os.mkdir("out")
    cli("convert", "in", "-o", "out")
    assert Path("out.index").exists() and cli("diff", "in", "out")


def test_a_saved_model_is_updated(tf, here, cli):
    for name, value in (("a", 1.0), ("b", 3.0)):
        module = tf.Module()
        module.w = tf.Variable(value)
        tf.saved_model.save(module, name)
    cli("average", "a", "b", "-o", "mean/"), cli("average", "a", "mean", "-o", "b", "--force")
    assert [float(tf.saved_model.load(name).w) for name in ("mean", "b")] == [2, 1.5]


def test_a_real_model_with_no_framework(torch, here):
    folder = Path(os.environ.get("DISTILGPT2") or absent("DISTILGPT2")).parent
    script = """
import sys
sys.modules.update(torch=None, transformers=None, safetensors=None)
from bundle._cli import main
main()"""
    python("-c", script, "convert", folder, "-o", "m/", "--max-shard-size", "200MB")
    tokenizer = need("transformers").AutoTokenizer.from_pretrained("m")
    ours = need("transformers").AutoModelForCausalLM.from_pretrained("m")
    assert_same(logits(ours), logits(type(ours).from_pretrained(folder)))
    assert tokenizer.decode(tokenizer.encode("a model")) == "a model"
    shutil.rmtree("m")


def test_a_tied_model_is_filled_from_its_own_folder(torch, here):
    (model := tiny("gpt2")).save_pretrained("m")
    assert torch.equal(logits(bundle.load("m", into=tiny("gpt2", 1))), logits(model))
    with pytest.raises(ValueError, match=r"missing: .*lm_head"):
        bundle.load("m", into=tiny("gpt2", tie_word_embeddings=False))


@pytest.mark.parametrize("has_links", [True, False])
def test_no_file_of_an_old_tokenizer_alters_a_new_one(torch, here, cli, monkeypatch, has_links):
    write("old", "safetensors"), write("new", "safetensors", seed=1)
    if not has_links:
        monkeypatch.setattr(os, "symlink", lambda *_: os.rmdir("."))
    os.remove("new/generation_config.json"), os.mkdir("old/additional_chat_templates")
    for name in ("special_tokens_map.json", "additional_chat_templates/a.jinja", "notes.txt"):
        Path("old", name).write_text("{}")
    assert "special_tokens_map.json" in cli("convert", "new", "-o", "old", "--force").stderr
    assert files("old").keys() == {*files("new"), "notes.txt"}
    os.remove("old/model.safetensors")
    assert "--force" in cli("convert", "new", "-o", "old/", exits=1).stderr


@pytest.mark.parametrize("edit", [("--cast", "float16"), ("--exclude", "w/*")])
def test_weights_that_a_saved_model_could_not_load_are_refused(tf, here, cli, edit):
    module = tf.Module()
    module.w, module.b = tf.Variable(1.0), tf.Variable(2)
    tf.saved_model.save(module, "m")
    before = files("m")
    for dest in ("m", "other/"):
        assert "could not load" in cli("convert", "m", "-o", dest, "--force", *edit, exits=1).stderr
    assert files("m") == before and not os.path.exists("other")
