"""Adapters as their libraries save them, with those libraries as oracles."""

import copy
import re
import warnings

import numpy as np
import pytest

import bundle
from bundle import ops
from bundle._models.loaded_names import SAME_NAMES
from tests.support.models import adapted, logits, pretrained, tiny
from tests.support.oracles import need
from tests.support.samples import flip

SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SMALL | {"vocab_size": 40, "num_key_value_heads": 2, "pad_token_id": 0}
VISION = SMALL | {"image_size": 8, "patch_size": 4}
EXPERTS = {
    "target_modules": ["q_proj"],
    "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
}
CASES = {
    "mixtral": ("AutoModelForCausalLM", TEXT | {"num_local_experts": 3}, EXPERTS),
    "qwen3_moe": (
        "AutoModelForCausalLM",
        TEXT | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
        EXPERTS,
    ),
    "gpt_oss": (
        "AutoModelForCausalLM",
        TEXT | {"num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 8, "intermediate_size": 16},
        EXPERTS,
    ),
    "vit": (
        "AutoModelForImageClassification",
        VISION,
        {"target_modules": "all-linear", "modules_to_save": ["classifier"]},
    ),
    "llava": (
        "AutoModelForImageTextToText",
        {
            "text_config": TEXT | {"model_type": "llama"},
            "vision_config": VISION | {"model_type": "clip_vision_model"},
        },
        {"target_modules": "all-linear"},
    ),
    "bert": ("AutoModelForMaskedLM", TEXT, {"target_modules": ["query", "value"], "bias": "all"}),
}


@pytest.mark.parametrize("kind", CASES)
def test_the_weights_are_pefts(torch, here, cli, kind):
    transformers, (auto, sizes, options) = need("transformers"), CASES[kind]
    auto = getattr(transformers, auto)
    auto.from_config(transformers.AutoConfig.for_model(kind, **sizes)).save_pretrained("base")
    expected = adapted(auto.from_pretrained("base"), "adapter", **options).merge_and_unload().state_dict()
    cli("convert", "base", "--lora", "adapter", "-o", "out/")
    torch.testing.assert_close(auto.from_pretrained("out").state_dict(), expected)
    assert not ops.diff("base", "out").equal


def test_several_adapters_with_weights(torch, here, cli):
    tiny("llama").save_pretrained("base")
    base, expected = (pretrained("base").state_dict() for _ in range(2))
    for name, weight, options in (
        ("a", 0.5, {}),
        ("b", -2, {"target_modules": ["v_proj", "up_proj"], "r": 2}),
    ):
        for key, value in (
            adapted(pretrained("base"), name, **options).merge_and_unload().state_dict().items()
        ):
            expected[key] += weight * (value - base[key])
    cli("convert", "base", "--lora", "a", "--lora", "b", "--lora-weights", "0.5,-2", "-o", "out/")
    torch.testing.assert_close(pretrained("out").state_dict(), expected)
    assert "already" in cli("convert", "out", "--lora", "b", "-o", "again/", exits=1).stderr
    assert "twice" in cli("convert", "base", "--lora", "a", "--lora", "a", "-o", "again/", exits=1).stderr
    assert (
        "weight" in cli("convert", "base", "--lora", "a", "--lora-weights", "1,2", "-o", "x/", exits=2).stderr
    )


def pipeline():
    diffusers, transformers = need("diffusers"), need("transformers")
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 16),
        layers_per_block=2,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=16,
        norm_num_groups=4,
        attention_head_dim=2,
    )
    text = transformers.CLIPTextModel(transformers.CLIPTextConfig(**SMALL, vocab_size=40))
    absent = dict.fromkeys(("vae", "tokenizer", "scheduler", "safety_checker", "feature_extractor"))
    return diffusers.StableDiffusionPipeline(
        unet=unet, text_encoder=text, requires_safety_checker=False, **absent
    )


@pytest.mark.parametrize("form", ["kohya", "diffusers"])
def test_an_image_models_lora_folds_as_diffusers_does(torch, here, form):
    pipe, factors = pipeline(), {}
    for name, short in (("unet", "unet"), ("text_encoder", "te")):
        (model := getattr(pipe, name)).save_pretrained(name)
        for path, module in model.named_modules():
            if not re.search(r"(to_[qv]|to_out\.0|proj_in|conv1|[qv]_proj|out_proj|fc1)$", path):
                continue
            shape = module.weight.shape
            down, up = torch.randn(2, *shape[1:]), torch.randn(shape[0], 2, *[1] * (len(shape) - 2))
            path = path if name == "unet" else "text_model." + path.removeprefix("text_model.")
            if form == "kohya":
                stem = f"lora_{short}_{path.replace('.', '_')}"
                factors |= {f"{stem}.lora_down.weight": down, f"{stem}.lora_up.weight": up}
                factors[f"{stem}.alpha"] = torch.tensor(0.5)
            else:
                factors |= {f"{name}.{path}.lora_A.weight": down, f"{name}.{path}.lora_B.weight": up}
    need("safetensors.torch").save_file(factors, "style.safetensors")
    with warnings.catch_warnings(action="ignore"):
        pipe.load_lora_weights(".", weight_name="style.safetensors")
        pipe.fuse_lora(lora_scale=0.8)
        pipe.unload_lora_weights()
    for name in ("unet", "text_encoder"):
        with pytest.warns(bundle.Notice, match="also changes"):
            bundle.save(f"out/{name}/", ops.fold_lora(name, "style.safetensors", weights=[0.8]))
        expected = getattr(pipe, name)
        torch.testing.assert_close(
            type(expected).from_pretrained(f"out/{name}").state_dict(), expected.state_dict()
        )
        assert not ops.diff(name, f"out/{name}").equal


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_an_extracted_adapter_gives_the_fine_tune_back(torch, here, cli, kind):
    tiny(kind).save_pretrained("base")
    tuned = adapted(pretrained("base"), "first", target_modules="all-linear").merge_and_unload()
    with torch.no_grad():
        for parameter in tuned.parameters():
            parameter += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1 or len(parameter) == 40)
    tuned.save_pretrained("tuned")
    shown = cli("extract", "tuned", "--base", "base", "--rank", 4, "-o", "out").stdout
    assert set(re.findall(r"[\d.]+%", shown)) == {"100.0%"}
    with warnings.catch_warnings(action="ignore"):
        loaded = need("peft").PeftModel.from_pretrained(pretrained("base"), "out")
    cli("convert", "base", "--lora", "out", "-o", "folded/")
    for model in (loaded, pretrained("folded")):
        torch.testing.assert_close(logits(model), logits(tuned), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("size", [50, 1100])
def test_extract_reports_the_share_that_it_keeps(here, size):
    rng, values = np.random.default_rng(0), 0.9 ** np.arange(size)
    left, right = (np.linalg.qr(rng.normal(size=(size, size)))[0] for _ in range(2))
    base = {"fc.weight": rng.normal(size=(size, size)).astype("f4")}
    bundle.save("tuned", {"fc.weight": base["fc.weight"] + (left * values @ right).astype("f4")})
    adapter = ops.extract_lora("tuned", base, rank=5)
    assert adapter.kept == {"fc.weight": pytest.approx((values[:5] ** 2).sum() / (values**2).sum(), abs=1e-4)}
    product = adapter["base_model.model.fc.lora_B.weight"] @ adapter["base_model.model.fc.lora_A.weight"]
    np.testing.assert_allclose(product, left[:, :5] * values[:5] @ right[:5], atol=1e-4)
    flip("tuned.data-00000-of-00001", 99)
    with pytest.raises(bundle.CorruptError):
        ops.extract_lora("tuned", base, rank=5)


@pytest.mark.parametrize("kind", CASES)
def test_peft_applies_an_adapter_that_was_extracted_from_any_model(torch, here, cli, kind):
    transformers, (auto, sizes, _) = need("transformers"), CASES[kind]
    auto = getattr(transformers, auto)
    for name in ("base", "tuned"):
        auto.from_config(transformers.AutoConfig.for_model(kind, **copy.deepcopy(sizes))).save_pretrained(
            name
        )
    cli("extract", "tuned", "--base", "base", "--rank", 16, "-o", "out")
    cli("convert", "base", "--lora", "out", "-o", "folded/")
    with warnings.catch_warnings(action="ignore"):
        loaded = (
            need("peft").PeftModel.from_pretrained(auto.from_pretrained("base"), "out").merge_and_unload()
        )
    for model in (loaded, auto.from_pretrained("folded")):
        torch.testing.assert_close(model.state_dict(), auto.from_pretrained("tuned").state_dict())


def test_the_models_that_keep_their_names_do(torch):
    mapping = need("transformers.conversion_mapping").get_checkpoint_conversion_mapping
    assert mapping("mixtral") and not any(map(mapping, SAME_NAMES))


def test_peft_gives_fused_experts_a_rank_of_their_own(torch, here, cli):
    transformers, (_, sizes, _) = need("transformers"), CASES["mixtral"]
    transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes)).save_pretrained("base")
    expected = adapted(pretrained("base"), "adapter", target_modules="all-linear").merge_and_unload()
    cli("convert", "base", "--lora", "adapter", "-o", "out/")
    torch.testing.assert_close(pretrained("out").state_dict(), expected.state_dict())
