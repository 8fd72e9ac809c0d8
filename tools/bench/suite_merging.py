"""Merging a real pretrained model, beside mergekit and peft."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import numpy as np
from models import distilgpt2, lora_model
from timing import OURS, Row, against, fresh_folder, race

import bundle

KEY = "transformer.h.0.attn.c_attn.weight"
MERGEKIT = """
from mergekit.config import MergeConfiguration
from mergekit.merge import MergeOptions, run_merge
config = dict(merge_method={method!r}, base_model={base!r}, dtype="float32", parameters={parameters!r})
config["models"] = [dict(model=name) for name in "ab"]
options = MergeOptions(copy_tokenizer=False, write_model_card=False, quiet=True)
run_merge(MergeConfiguration.model_validate(config), "out/m", options)
"""
PEFT = """
import peft, transformers
base = transformers.AutoModelForCausalLM.from_pretrained("base")
peft.PeftModel.from_pretrained(base, "adapter").merge_and_unload().save_pretrained("out/m")
"""
METHODS = {
    "task_arithmetic": {},
    "ties": {"density": 0.5},
    "dare_ties": {"density": 0.5},
    "slerp": {"t": 0.3},
}


def compare(work: str, ours: str, peer: str, theirs: str, is_random: bool = False) -> Iterator[Row]:
    found = []

    def check(*_: object) -> None:
        found.append(bundle.open("out/m")[KEY])
        if not is_random and np.isclose(found[0], found[-1], atol=1e-5).mean() < 0.9999:
            raise AssertionError(f"{work}: the results differ")

    scripts = {OURS: f"import bundle; bundle.save('out/m/', bundle.ops.{ours}, durable=False)", peer: theirs}
    contenders = {name: partial(exec, script, {}) for name, script in scripts.items()}
    times = race(contenders, partial(fresh_folder, "out"), check, runs=2 if "ties" in work else 7)
    yield from against(f"{work} on distilgpt2, imports aside", times, {peer: 1})
    processes = {
        name: partial(subprocess.check_call, [sys.executable, "-c", s]) for name, s in scripts.items()
    }
    times = race(processes, partial(fresh_folder, "out"), check, runs=1)
    yield from against(f"{work} on distilgpt2, whole process", times, {peer: 0.5})


def run() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    for name, noise in (("base", 0), ("a", 0.01), ("b", 0.01)):
        source = bundle.ops.select(distilgpt2(), exclude="*.attn.bias")  # Masks, which the peers drop.
        bundle.save(
            f"{name}/", bundle.ops.map(lambda _, w, s=noise: w + s * rng.normal(size=w.shape), source)
        )
    lora_model().save_pretrained("adapter")
    yield from compare("Fold LoRA", "fold_lora('base', 'adapter')", "peft", PEFT)
    for method, options in METHODS.items():
        base = None if method == "slerp" else "base"
        theirs = MERGEKIT.format(method=method, base=base or "a", parameters={"weight": 1, **options})
        ours = f"combine(['a', 'b'], method={method!r}, base={base!r}, **{options!r})"
        yield from compare(f"`{method}`", ours, "mergekit", theirs, is_random=method.startswith("dare"))
