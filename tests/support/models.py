"""Tiny models of real architectures, made by the real tools."""

import warnings

from tests.support.oracles import need

_SMALL = {"vocab_size": 40, "bos_token_id": 0, "eos_token_id": 0}


def tiny(kind, seed=0, **changes):
    transformers = need("transformers")
    need("torch").manual_seed(seed)
    if kind == "gpt2":
        config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=16, **_SMALL, **changes)
    else:
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = transformers.LlamaConfig(**sizes, **_SMALL, **changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def pretrained(folder):
    """As transformers loads it, with no weight missing or left over."""
    model, report = need("transformers").AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval()


def logits(model):
    torch = need("torch")
    with torch.no_grad():
        return model.eval()(torch.arange(12)[None]).logits


def adapted(model, folder, **options):
    """Saves an adapter with noise in all that it trains, since a new one changes nothing."""
    peft, torch = need("peft"), need("torch")
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        wrapped = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6, **options}))
        for parameter in wrapped.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
        wrapped.save_pretrained(folder)
    return wrapped


def save_tokenizer(folder, tokens):
    tokenizers = need("tokenizers")
    words = tokenizers.models.WordLevel({token: at for at, token in enumerate(tokens)}, "t0")
    need("transformers").PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), bos_token="t1", eos_token="t2"
    ).save_pretrained(folder)
