"""Folding adapters, with peft as the oracle."""

import json
from pathlib import Path

import pytest

import bundle
from bundle import ops
from bundle.ops._lora.folding import _OTHERWISE_TIED
from tests.support.models import adapted, logits, pretrained, tiny
from tests.support.oracles import need
from tests.support.samples import assert_same

VARIANTS = {
    "plain": ("llama", {"target_modules": "all-linear"}),
    "rsLoRA and patterns": (
        "llama",
        {"use_rslora": True, "rank_pattern": {"q_proj": 2, "proj": 3}, "alpha_pattern": {r"layers\.1.*": 20}},
    ),
    "DoRA": ("llama", {"use_dora": True, "target_modules": ["q_proj", "up_proj", "embed_tokens"]}),
    "whole modules": ("llama", {"modules_to_save": ["lm_head", "norm"]}),
    "Conv1D": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "bias": "all"}),
    "Conv1D with DoRA": ("gpt2", {"target_modules": ["c_proj"], "use_dora": True}),
    "a bias of its own": ("gpt2", {"target_modules": ["c_fc"], "lora_bias": True}),
}
TIED = {
    "head": {"target_modules": ["c_proj", "lm_head"]},
    "embedding": {"target_modules": ["wte"]},
    "a copy of the head": {"target_modules": ["c_attn"], "modules_to_save": ["lm_head"]},
}


@pytest.mark.parametrize(("kind", "options"), VARIANTS.values(), ids=VARIANTS)
def test_the_weights_are_pefts(torch, here, cli, kind, options):
    (model := tiny(kind)).save_pretrained("base")
    expected = adapted(model, "adapter", **options).merge_and_unload().state_dict()
    cli("convert", "base", "--lora", "adapter", "-o", "out/")
    torch.testing.assert_close(pretrained("out").state_dict(), expected)
    assert not ops.diff("base", "out").equal


@pytest.mark.parametrize("options", TIED.values(), ids=TIED)
def test_a_tied_head_gives_the_adapted_outputs(torch, here, cli, options):
    (model := tiny("gpt2")).save_pretrained("base")
    expected = logits(adapted(model, "adapter", **options))
    assert not cli("convert", "base", "--lora", "adapter", "-o", "out/").stderr
    torch.testing.assert_close(logits(pretrained("out")), expected)


def test_a_tied_embedding_of_another_name(torch, here, cli):
    transformers = need("transformers")
    config = transformers.CTRLConfig(vocab_size=40, n_embd=16, n_layer=1, n_head=2, dff=32)
    (model := transformers.AutoModelForCausalLM.from_config(config)).save_pretrained("base")
    expected = logits(adapted(model, "adapter", target_modules=["w"]))
    cli("convert", "base", "--lora", "adapter", "-o", "out/")
    torch.testing.assert_close(logits(pretrained("out")), expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["fc1"], "modules_to_save": ["output_projection"]},
    ],
)
def test_a_tied_head_of_another_name_is_refused(torch, here, cli, options):
    transformers = need("transformers")
    config = transformers.BioGptConfig(
        vocab_size=40, hidden_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    (model := transformers.AutoModelForCausalLM.from_config(config)).save_pretrained("base")
    adapted(model, "adapter", **options)
    assert "merge_and_unload" in cli("convert", "base", "--lora", "adapter", "-o", "out/", exits=1).stderr


def test_the_models_that_tie_otherwise_are_those_of_transformers(torch):
    transformers, unusual = need("transformers"), {}
    for kind, name in need(
        "transformers.models.auto.modeling_auto"
    ).MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
        if ties := getattr(getattr(transformers, name, None), "_tied_weights_keys", None):
            unusual[kind] = [*ties] != ["lm_head.weight"] and [*ties.values()] != ["lm_head.weight"]
    assert set(filter(unusual.get, unusual)) == _OTHERWISE_TIED


def test_an_adapter_is_found_beside_a_whole_model(torch, here, cli):
    (model := tiny("llama")).save_pretrained("both")
    expected = logits(adapted(model, "both"))
    cli("convert", "both/model.safetensors", "--lora", "both", "-o", "out/")
    torch.testing.assert_close(logits(pretrained("out")), expected)
    assert "no LoRA" in cli("convert", "out", "--lora", "both/model.safetensors", "-o", "x", exits=1).stderr


def test_an_adapter_is_not_sharded_nor_put_over_a_model(torch, here, cli):
    (model := tiny("llama")).save_pretrained("base")
    adapted(model, "adapter")
    assert "peft" in cli("convert", "adapter", "-o", "out/", "--max-shard-size", "500", exits=1).stderr
    assert "another folder" in cli("convert", "adapter", "-o", "base/", "--force", exits=1).stderr


def test_a_grown_vocabulary(torch, here, cli):
    tiny("llama").save_pretrained("base")
    (model := pretrained("base")).resize_token_embeddings(44, mean_resizing=False)
    expected = logits(adapted(model, "adapter", modules_to_save=["embed_tokens", "lm_head"]))
    cli("convert", "base", "--lora", "adapter", "-o", "out/")
    torch.testing.assert_close(logits(pretrained("out")), expected)


def test_a_new_head_changes_the_class_and_the_labels(torch, here, cli):
    tiny("llama", pad_token_id=0).save_pretrained("base")
    classifier = need("transformers").AutoModelForSequenceClassification
    expected = logits(
        adapted(classifier.from_pretrained("base", num_labels=3), "adapter", task_type="SEQ_CLS")
    )
    cli("convert", "base", "--lora", "adapter", "-o", "out/")
    folded = classifier.from_pretrained("out")
    assert folded.config.architectures == ["LlamaForSequenceClassification"]
    torch.testing.assert_close(logits(folded), expected)


@pytest.mark.parametrize("use_dora", [False, True])
def test_convolutions_and_weights_that_stream(torch, here, use_dora):
    layers = torch.nn.Conv1d(2, 3, 2), torch.nn.Conv2d(2, 3, (2, 3)), torch.nn.Linear(700, 900)
    bundle.save("base", model := torch.nn.Sequential(*layers))
    expected = adapted(model, "adapter", target_modules=list("012"), use_dora=use_dora).merge_and_unload()
    bundle.save("out", folded := ops.fold_lora("base", "adapter"))
    torch.testing.assert_close(bundle.load("out", framework="torch"), expected.state_dict())
    assert_same(
        folded.lookup_slice("2.weight", (slice(800, 803), 5)), bundle.open("out")["2.weight"][800:803, 5]
    )


def edit_config(**changes):
    path = Path("adapter/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_wrong_orientation_is_corrected_as_peft_would(torch, here):
    (model := tiny("llama")).save_pretrained("base")
    expected = adapted(model, "adapter").merge_and_unload().state_dict()
    edit_config(fan_in_fan_out=True)
    torch.testing.assert_close(
        bundle.load(ops.fold_lora("base", "adapter"), framework="torch"), dict(expected)
    )


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"use_qalora": True}, "use_qalora"),
        ({"r": 5}, "rank"),
        ({}, "layers.1.*matches nothing"),
    ],
)
def test_what_cannot_be_folded_is_refused_by_name(torch, here, changes, word):
    (model := tiny("llama")).save_pretrained("base")
    adapted(model, "adapter")
    edit_config(**changes)
    with pytest.raises(bundle.BundleError, match=word):
        ops.fold_lora(ops.select("base", exclude="model.layers.1.*"), "adapter")
