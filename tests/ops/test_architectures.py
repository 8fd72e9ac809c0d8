"""Tiny models of many architectures through every edit, judged by transformers and peft.

A seeded sample runs by default. TENSORBUNDLE_ALL_ARCHITECTURES=1 runs them all.
"""

import copy
import os
import random
import re

import pytest

import bundle
from bundle import ops
from tests.support.models import adapted, save_tokenizer
from tests.support.oracles import need

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::FutureWarning", "error::bundle.Notice"
)
VOCABULARY = 44
TEXT = {
    "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2,
    "vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
GROUPED = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = GROUPED | {"num_experts_per_tok": 2, "moe_intermediate_size": 12}
SEQUENCES = {
    "d_model": 16,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 24,
    "decoder_ffn_dim": 24,
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "decoder_start_token_id": 1,
}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, "vocab_size": VOCABULARY}
VISION = {
    "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2,
    "image_size": 8, "patch_size": 4,
}  # fmt: skip
AUDIO = TEXT | {
    "conv_dim": [8, 8],
    "conv_stride": [2, 2],
    "conv_kernel": [3, 3],
    "num_conv_pos_embedding_groups": 2,
}
SMALL_GPT = {
    "n_embd": 16,
    "n_layer": 2,
    "n_head": 2,
    "vocab_size": VOCABULARY,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ARCHITECTURES = {
    **{
        f"{name}ForCausalLM": GROUPED
        for name in ["Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2", "Olmo2", "Granite", "Cohere"]
    },
    **{f"{name}ForCausalLM": TEXT for name in ["Phi", "Phi3", "GPTNeoX", "Falcon", "BioGpt", "Persimmon"]},
    "Starcoder2ForCausalLM": GROUPED,
    "OPTForCausalLM": TEXT | {"ffn_dim": 24, "word_embed_proj_dim": 16},
    "BloomForCausalLM": {"hidden_size": 16, "n_layer": 2, "n_head": 2, "vocab_size": VOCABULARY},
    "GPT2LMHeadModel": SMALL_GPT,
    "GPTJForCausalLM": SMALL_GPT | {"rotary_dim": 4},
    "MixtralForCausalLM": GROUPED | {"num_local_experts": 3},
    "Qwen3MoeForCausalLM": EXPERTS | {"num_experts": 3},
    "Qwen2MoeForCausalLM": EXPERTS | {"num_experts": 3, "shared_expert_intermediate_size": 12},
    "OlmoeForCausalLM": TEXT | {"num_experts": 3, "num_experts_per_tok": 2},
    **{
        f"{name}ForCausalLM": GROUPED | {"num_local_experts": 3, "num_experts_per_tok": 2}
        for name in ["GptOss", "GraniteMoe", "Phimoe"]
    },
    "Llama4ForCausalLM": GROUPED | {"num_local_experts": 3, "intermediate_size_mlp": 24},
    "MambaForCausalLM": {
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "state_size": 4,
        "vocab_size": VOCABULARY,
    },
    "CTRLLMHeadModel": {"n_embd": 16, "n_layer": 2, "n_head": 2, "dff": 24, "vocab_size": VOCABULARY},
    **{f"{name}ForMaskedLM": TEXT for name in ["Bert", "Roberta", "Electra"]},
    **{f"{name}ForSequenceClassification": TEXT for name in ["Bert", "DebertaV2", "XLMRoberta"]},
    "DistilBertForMaskedLM": {
        "dim": 16,
        "hidden_dim": 24,
        "n_layers": 2,
        "n_heads": 2,
        "vocab_size": VOCABULARY,
    },
    "NomicBertModel": TEXT,
    "T5ForConditionalGeneration": T5,
    "BartForConditionalGeneration": SEQUENCES,
    "PegasusForConditionalGeneration": SEQUENCES,
    **{f"{name}ForImageClassification": VISION for name in ["ViT", "DeiT", "Beit"]},
    "Dinov2ForImageClassification": VISION | {"use_swiglu_ffn": True},
    "SwinModel": {
        "image_size": 8,
        "patch_size": 2,
        "embed_dim": 8,
        "depths": [2],
        "num_heads": [2],
        "window_size": 2,
    },
    "Wav2Vec2ForCTC": AUDIO,
    "HubertModel": AUDIO,
    "CLIPModel": {"text_config": TEXT, "vision_config": VISION, "projection_dim": 8},
    "LlavaForConditionalGeneration": {
        "text_config": GROUPED | {"model_type": "llama"},
        "vision_config": VISION | {"model_type": "clip_vision_model"},
        "image_token_id": 43,
    },
}
SAMPLE = random.Random(0).sample(sorted(ARCHITECTURES), 8)
SAMPLE = sorted({*SAMPLE, "GptOssForCausalLM", "Llama4ForCausalLM", "CTRLLMHeadModel"})


class Architecture:
    def __init__(self, name):
        self.torch, self.kind = need("torch"), getattr(need("transformers"), name)
        self.settings = ARCHITECTURES[name]

    def new(self, seed):
        self.torch.manual_seed(seed)
        model = self.kind(self.kind.config_class(**copy.deepcopy(self.settings))).eval()
        for parameter in model.parameters():  # So that no two tensors are alike, as new biases are.
            parameter.data += 0.05 * self.torch.randn_like(parameter) * parameter.requires_grad
        return model

    def loaded(self, folder):
        model, report = self.kind.from_pretrained(folder, output_loading_info=True, dtype="float32")
        assert not any(report.values()), report
        return model.eval()

    def outputs(self, model):
        torch, base = self.torch, getattr(model, "get_base_model", lambda: model)()
        ids, generator = torch.arange(3, 40)[None], torch.Generator().manual_seed(0)
        given = {"pixel_values": torch.randn(1, 3, 8, 8, generator=generator), "input_ids": ids}
        given["input_values"] = torch.randn(1, 64, generator=generator)
        inputs = {base.main_input_name: given[base.main_input_name]}
        inputs |= {"decoder_input_ids": ids} if base.config.is_encoder_decoder else {}
        if "vision_config" in self.settings:
            inputs["pixel_values"] = given["pixel_values"]
            inputs["input_ids"] = torch.cat([ids, torch.full((1, 4), 43)], 1)
        with torch.no_grad():
            return base.eval()(**inputs)[0]

    def expect_weights(self, folder, wanted, tolerance=1e-5):
        self.torch.testing.assert_close(
            self.loaded(folder).state_dict(), wanted, atol=tolerance, rtol=tolerance
        )

    def expect_outputs(self, found, wanted):
        self.torch.testing.assert_close(self.outputs(found), self.outputs(wanted), atol=2e-4, rtol=2e-3)


@pytest.fixture(params=ARCHITECTURES if os.environ.get("TENSORBUNDLE_ALL_ARCHITECTURES") else SAMPLE)
def case(request, here):
    made = Architecture(request.param)
    made.a, made.b = made.new(0), made.new(1)
    made.a.save_pretrained("a")
    made.b.save_pretrained("b")
    return made


def mean_of(case):
    others = case.b.state_dict()
    return {
        key: (own + others[key]) / 2 if own.is_floating_point() else own
        for key, own in case.a.state_dict().items()
    }


def test_cast(case):
    bundle.save("out/", ops.cast("a", "fp16"))
    case.expect_weights("out", case.a.state_dict(), 2e-3)


def test_average(case):
    bundle.save("out/", ops.average(["a", "b"]))
    case.expect_weights("out", mean_of(case))


def test_stack(case):
    slices = [{"sources": [{"model": "a", "layer_range": span}]} for span in ([0, 2], [1, 2])]
    try:
        bundle.save("out/", ops.recipe({"merge_method": "passthrough", "slices": slices}))
    except ValueError as error:
        if "depths" in case.settings:  # Swin's layers are its stages, and it has one.
            assert "has 1 layers" in str(error)
            return
        assert "one stack of layers" in str(error)
        assert case.a.config.is_encoder_decoder or "vision_config" in case.settings
        return
    found, old = case.loaded("out").state_dict(), case.a.state_dict()
    assert len(found) > len(old)
    for key, value in found.items():
        assert case.torch.equal(value, old[key if key in old else key.replace(".2.", ".1.", 1)]), key


def test_recipe_with_a_tokenizer(case):
    tokens, order = [f"t{number}" for number in range(VOCABULARY)], [*range(5), *range(VOCABULARY - 1, 4, -1)]
    wanted, has_tokens = mean_of(case), case.a.main_input_name == "input_ids"
    recipe = {"merge_method": "linear", "models": ["a", "b"], "parameters": {"weight": 1}}
    if has_tokens:
        for tensor in {own.data_ptr(): own for own in case.b.state_dict().values()}.values():
            if VOCABULARY in tensor.shape:
                tensor.copy_(tensor.index_select(tensor.shape.index(VOCABULARY), case.torch.tensor(order)))
        case.b.save_pretrained("b")
        save_tokenizer("a", tokens)
        save_tokenizer("b", [tokens[at] for at in order])
    bundle.save("out/", ops.recipe(recipe | ({"tokenizer_source": "union"} if has_tokens else {})))
    case.expect_weights("out", wanted)


def linear_layers(model):
    kinds = {name: type(module).__name__ for name, module in model.named_modules()}
    return [
        name
        for name, kind in kinds.items()
        if kind.endswith(("Linear", "Conv1D"))
        and re.search(r"\.\d+\.", name)
        and "mixer.out_proj" not in name
    ]


@pytest.mark.parametrize("has_transformers", [True, False])
def test_fold(case, has_transformers, monkeypatch):
    monkeypatch.setattr("bundle._models.loaded_names.find_spec", lambda _: has_transformers)
    tuned = adapted(case.loaded("a"), "adapter", target_modules=linear_layers(case.a))
    bundle.save("out/", ops.fold_lora("a", "adapter"))
    case.expect_outputs(case.loaded("out"), tuned)


def test_extraction_and_its_fold(case):
    bundle.save("adapter/", ops.extract_lora("b", "a", rank=48))
    case.expect_outputs(need("peft").PeftModel.from_pretrained(case.loaded("a"), "adapter"), case.b)
    bundle.save("out/", ops.fold_lora("a", "adapter"))
    case.expect_outputs(case.loaded("out"), case.b)


def test_warm_start(case):
    bundle.warm_start("a", case.b)
    case.torch.testing.assert_close(case.b.state_dict(), case.a.state_dict(), atol=0, rtol=0)


def saved(name, **settings):
    made = Architecture(name) if name in ARCHITECTURES else Architecture("BertForMaskedLM")
    made.kind, made.settings = getattr(need("transformers"), name), ARCHITECTURES.get(name, {}) | settings
    made.new(0).save_pretrained("a")
    return made


@pytest.mark.parametrize(
    ("name", "settings", "options"),
    [
        (
            "LlavaForConditionalGeneration",
            {"tie_word_embeddings": True},
            {"target_modules": ["q_proj"], "modules_to_save": ["model.language_model.embed_tokens"]},
        ),
        ("GraniteMoeForCausalLM", {}, {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
    ],
)
def test_an_adapter_whose_config_has_other_names_than_the_file(here, name, settings, options):
    case = saved(name, **settings)
    tuned = adapted(case.loaded("a"), "adapter", **options)
    bundle.save("out/", ops.fold_lora("a", "adapter"))
    case.expect_outputs(case.loaded("out"), tuned)


@pytest.mark.parametrize("name", ["GPTNeoXForCausalLM", "BertForMaskedLM"])
def test_a_grown_vocabulary_is_extracted_and_folded(here, name):
    case = saved(name)
    (tuned := case.new(1)).resize_token_embeddings(VOCABULARY + 2)
    tuned.save_pretrained("b")
    bundle.save("adapter/", ops.extract_lora("b", "a", rank=48))
    bundle.save("out/", ops.fold_lora("a", "adapter"))
    case.expect_outputs(case.loaded("out"), tuned)


@pytest.mark.parametrize(
    ("name", "settings", "loads"),
    [
        ("BeitForImageClassification", {}, True),
        ("Llama4ForCausalLM", {}, True),
        ("ModernBertModel", TEXT | {"cls_token_id": 1, "sep_token_id": 2}, False),
        ("SwinModel", {"depths": [1, 1], "num_heads": [2, 2]}, False),
    ],
)
def test_a_shortened_stack_loads_or_is_refused(here, name, settings, loads):
    case = saved(name, **settings)
    recipe = {"merge_method": "passthrough", "slices": [{"sources": [{"model": "a", "layer_range": [1, 2]}]}]}
    if loads:
        bundle.save("out/", ops.recipe(recipe))
        assert case.loaded("out").config.num_hidden_layers == 1
    else:
        with pytest.raises(bundle.BundleError, match="would not load"):
            bundle.save("out/", ops.recipe(recipe))
