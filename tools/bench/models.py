"""The data that the suites share."""

import os
from typing import Any

import numpy as np

import bundle

Tensors = dict[str, Any]


def transformer(seed: int = 0) -> Tensors:
    """74 float32 tensors, 512 MB."""
    width, rng = 1024, np.random.default_rng(seed)
    shapes = {"embedding": (26_624, width), "final_norm": (width,)}
    for layer in range(8):
        block = dict.fromkeys(("q", "k", "v", "o"), (width, width))
        block |= {"up": (width, 4 * width), "down": (4 * width, width), "up_bias": (4 * width,)}
        block |= dict.fromkeys(("attention_norm", "mlp_norm"), (width,))
        shapes |= {f"layer_{layer}/{name}": shape for name, shape in block.items()}
    return {key: rng.random(shape, np.float32) for key, shape in shapes.items()}


def tiny(count: int) -> Tensors:
    """Tensors of 256 bytes."""
    rows = np.random.default_rng(0).random((count, 64), np.float32)
    return {f"model/layer_{n // 10}/weight_{n % 10}": row.copy() for n, row in enumerate(rows)}


def write_parts(folder: str, workers: int, tensors: int) -> list[str]:
    """Each worker holds one row of every tensor."""
    row = np.ones((1, 16), np.float32)
    for worker in range(workers):
        with bundle.BundleWriter(f"{folder}/{worker}/part", durable=False) as writer:
            for number in range(tensors):
                writer.add_slice(f"layer_{number}/w", (workers, 16), np.s_[worker : worker + 1], row * worker)
    return [f"{folder}/{worker}/part" for worker in range(workers)]


def distilgpt2() -> str:
    """The folder of a real pretrained model."""
    from huggingface_hub import hf_hub_download

    names = ("config.json", "generation_config.json", "model.safetensors")
    return [os.path.dirname(hf_hub_download("distilbert/distilgpt2", name)) for name in names][-1]


def lora_model() -> Any:
    import peft
    import transformers

    config = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    return peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(distilgpt2()), config)


def recipes(base: str, *tuned: str) -> dict[str, dict[str, Any]]:
    """One for each method, with as many of the two fine-tunes as it takes."""
    from bundle.ops._merging.methods import METHODS

    settings = {"weight": 0.6, "density": 0.5, "t": 0.3, "select_topk": 0.5}
    return {
        name: {
            "merge_method": name,
            "dtype": "float32",
            "parameters": settings,
            "models": [{"model": own} for own in tuned[: int(min(2, method.models[1]))]],
            **({} if method.base == "member" else {"base_model": base}),
        }
        for name, method in METHODS.items()
    }


def varied(count: int, seed: int, dtype: Any = np.float32) -> Tensors:
    """Small matrices of 200 shapes, under names of many lengths, in no order."""
    rng = np.random.default_rng(seed)
    shapes = rng.integers((1, 4), (24, 40), (200, 2))[rng.integers(200, size=count)]
    parts = ["attention/query/kernel", "mlp/up/w", "norm/scale", "experts/gate_projection/bias"]
    return {
        f"model/block_{n // 40}/head_{n % 10}/{parts[n // 10 % 4]}": rng.standard_normal(shape).astype(dtype)
        for n, shape in zip(rng.permutation(count), shapes, strict=True)
    }
