"""Warm starts of real models."""

import numpy as np
import pytest

import bundle
from tests.support.models import adapted, logits, tiny
from tests.support.oracles import need
from tests.support.samples import assert_same, torchrun


def weights(model):
    return {key: value.clone() for key, value in model.state_dict().items()}


def test_the_model_is_found_under_wrappers_in_a_training_state(torch, here):
    old = tiny("gpt2", 1).bfloat16()
    wrapped = {f"module._orig_mod.{key}": value for key, value in old.state_dict().items()}
    torch.save({"state_dict": wrapped, "epoch": 3, "other": torch.ones(1)}, "last.ckpt")
    model = tiny("gpt2")
    report = bundle.warm_start("last.ckpt", torch.nn.DataParallel(model))
    assert (report.filled, report.fresh, report.unused) == (list(model.state_dict()), [], ["other"])
    assert_same(weights(model), weights(old.float()))

    bundle.save("both", {"model": old, "ema": (average := tiny("gpt2", 2))})
    with pytest.raises(bundle.MismatchError, match=r"several ways.*rename=\{'\^ema\[./]': ''}"):
        bundle.warm_start("both", model)
    bundle.warm_start("both", model, rename={"^ema[./]": ""})
    assert_same(weights(model), weights(average))


def test_a_new_head_and_a_larger_vocabulary(torch, here):
    transformers, old = need("transformers"), tiny("llama", 1, tie_word_embeddings=True)
    old.save_pretrained("old"), old.model.save_pretrained("base")
    classifier = transformers.LlamaForSequenceClassification(old.config)
    before = weights(classifier)
    with pytest.raises(bundle.MismatchError, match=r"(?s)score.weight was not saved.*fresh=\['score.\*']"):
        bundle.warm_start("base", classifier)
    assert_same(weights(classifier), before)
    assert bundle.warm_start("base", classifier, fresh="score.*").fresh == ["score.weight"]
    assert_same(
        [weights(classifier.model), classifier.score.weight.data],
        [weights(old.model), before["score.weight"]],
    )

    for size in (50, 30):
        (model := tiny("llama", tie_word_embeddings=True)).resize_token_embeddings(size, mean_resizing=False)
        expected = model.lm_head.weight.detach().clone()
        expected[:40] = old.lm_head.weight.detach()[:size]
        with pytest.raises(bundle.MismatchError, match="grow="):
            bundle.warm_start("old", model)
        assert bundle.warm_start("old", model, grow="*embed*").grown == [
            "model.embed_tokens.weight",
            "lm_head.weight",
        ]
        assert torch.equal(model.lm_head.weight, expected)


def test_the_names_that_transformers_changes_as_it_loads(torch, here):
    transformers = need("transformers")
    config = transformers.ViTConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=16)
    (old := transformers.ViTModel(config)).save_pretrained("old")
    bundle.warm_start("old", model := transformers.ViTModel(config))
    assert_same(weights(model), weights(old))


@pytest.mark.parametrize("options", [{}, {"use_dora": True, "modules_to_save": ["lm_head"]}])
def test_a_base_and_its_adapter_go_into_a_peft_model(torch, here, options):
    options |= {"target_modules": ["q_proj", "v_proj"]}
    tiny("llama", 1).save_pretrained("base")
    old, model = (
        adapted(tiny("llama", 1), "adapter", **options),
        adapted(tiny("llama", 2), "other", **options),
    )
    with pytest.raises(bundle.MismatchError, match=r"fresh=\['\*lora_\*']"):
        bundle.warm_start("base", model)
    bundle.warm_start("base", model, fresh="*lora_*"), bundle.warm_start("adapter", model)
    assert torch.equal(logits(model), logits(old))
    for unlike, message in (({"lora_alpha": 1}, "lora_alpha"), ({"target_modules": ["q_proj"]}, "no place")):
        with pytest.raises(bundle.MismatchError, match=message):
            bundle.warm_start("adapter", adapted(tiny("llama"), "other", **options | unlike))


def test_an_overflow_is_found_before_anything_changes(here):
    model = {"a": np.zeros(10_000_000, np.float32), "b": np.zeros(1, np.float16)}
    with pytest.raises(bundle.BundleError, match="overflow"):
        bundle.warm_start({"a": np.ones(10_000_000, np.float32), "b": np.array([1e9])}, model)
    assert not model["a"].any()


def test_jax_trees(jax, here):
    nnx, optax = need("flax.nnx"), need("optax")
    params = {"embed": jax.numpy.ones((3, 2)), "layers": [{"kernel": jax.numpy.full((2, 2), 2.0)}]}
    bundle.save(
        "old",
        need("flax.training.train_state").TrainState.create(apply_fn=None, params=params, tx=optax.adam(1)),
    )
    new = {
        "embed": jax.numpy.zeros((4, 2), "bfloat16"),
        "layers": [{"kernel": jax.ShapeDtypeStruct((2, 2), "float32")}],
    }
    state = bundle.warm_start(
        "old", {"params": new | {"head": 7 * params["embed"]}}, grow="*embed", fresh="*head"
    ).state
    found = jax.tree.map(lambda array: np.asarray(array)[:, 0].tolist(), state)["params"]
    assert found == {"embed": [1, 1, 1, 0], "layers": [{"kernel": [2, 2]}], "head": [7, 7, 7]}
    bundle.warm_start("old", layer := nnx.Linear(2, 2, rngs=nnx.Rngs(0)), fresh="bias*")
    assert layer.kernel[...].tolist() == [[2, 2], [2, 2]]


SHARDED = """
import torch, bundle
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 5))
expected = {key: value.clone() for key, value in model.state_dict().items()}
for key, value in bundle.load("old", framework="torch").items():
    expected[key][: len(value)] = value
bundle.warm_start("old", fully_shard(model), grow="0.*", fresh="1.bias")
assert all(torch.equal(value.full_tensor(), expected[key]) for key, value in model.state_dict().items())
torch.distributed.barrier()
import os
os._exit(0)  # gloo's threads sometimes abort the interpreter as it ends.
"""


def test_fsdp(torch, here):
    bundle.save("old", {"0.weight": torch.rand(6, 4).half(), "1.weight": torch.rand(5, 4).bfloat16()})
    (here / "sharded.py").write_text(SHARDED)
    torchrun(2, "sharded.py")


@pytest.mark.parametrize("kind", ["mixtral", "qwen2_moe"])
def test_experts_are_joined(torch, here, kind):
    transformers = need("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 6, "num_hidden_layers": 1, "vocab_size": 9}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "moe_intermediate_size": 6}
    config = transformers.AutoConfig.for_model(kind, **sizes)
    old, new = (transformers.AutoModelForCausalLM.from_config(config) for _ in range(2))
    old.save_pretrained("old")
    assert not bundle.warm_start("old", new).unused
    assert_same(weights(new), weights(old))


def test_a_tied_source_fills_an_untied_head_and_a_prompt_its_encoder(torch, here):
    (old := tiny("llama", tie_word_embeddings=True)).save_pretrained("old")
    bundle.warm_start("old", new := tiny("llama", 1))
    assert torch.equal(logits(new), logits(old))
    peft = need("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    old, new = (peft.get_peft_model(model, config) for model in (old, new))
    old.save_pretrained("prompt")
    bundle.warm_start("prompt", new)
    assert torch.equal(logits(new), logits(old))


def test_keras_layers_never_shift(here):
    keras = need("keras")

    def model(*names, width=4):
        layers = (keras.layers.Dense(width if name == "head" else 4, name=name) for name in names)
        return keras.Sequential([keras.Input((4,)), *layers])

    bundle.save("step", {"model": (old := model("a", "b", "head"))})
    old.save("old.keras")
    for names in (("b", "head"), ("new", "a", "b", "head")):
        with pytest.raises(bundle.MismatchError, match="order alone"):
            bundle.warm_start(bundle.load("step", framework="numpy"), model(*names), fresh="*")
        bundle.warm_start("step", new := model(*names), fresh="*")
        assert_same(new.get_layer("b").get_weights(), old.get_layer("b").get_weights())
    for source, new in (
        ("step", model("a", "b", "head", width=2)),
        ("old.keras", model("b", "a", "head", width=2)),
    ):
        assert sorted(bundle.warm_start(source, new, fresh="head/*").fresh) == ["head/bias", "head/kernel"]
        assert_same(new.get_layer("b").get_weights(), old.get_layer("b").get_weights())
