"""Merging a real pretrained model, beside mergekit and peft."""

import re
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import numpy as np
from models import distilgpt2, lora_model, recipes
from timing import OURS, Row, against, fresh_folder, race

import bundle

SLOW = "`ties|breadcrumbs|della|sce"  # For mergekit.
KEY = "transformer.h.0.attn.c_attn.weight"
MERGEKIT = """
from mergekit.config import MergeConfiguration
from mergekit.merge import MergeOptions, run_merge
options = MergeOptions(copy_tokenizer=False, write_model_card=False, quiet=True)
run_merge(MergeConfiguration.model_validate({recipe!r}), "out/m", options)
"""
PEFT = """
import peft, transformers
base = transformers.AutoModelForCausalLM.from_pretrained("base")
peft.PeftModel.from_pretrained(base, "adapter").merge_and_unload().save_pretrained("out/m")
"""


def compare(work: str, ours: str, peer: str, theirs: str, target: float) -> Iterator[Row]:
    found = []

    def check(*_: object) -> None:
        found.append(bundle.open("out/m")[KEY])
        agreement = 0 if re.search("dare|della", work) else 0.99 if "arcee" in work else 0.9999
        if np.isclose(found[0], found[-1], atol=1e-5).mean() < agreement:
            raise AssertionError(f"{work}: the results differ")

    scripts = {OURS: f"import bundle; bundle.save('out/m/', bundle.ops.{ours}, durable=False)", peer: theirs}
    contenders = {name: partial(exec, script, {}) for name, script in scripts.items()}
    times = race(contenders, partial(fresh_folder, "out"), check, runs=1 if re.search(SLOW, work) else 5)
    yield from against(f"{work} on distilgpt2, imports aside", times, {peer: target})
    if not re.search("LoRA|task_arithmetic", work):
        return
    processes = {
        name: partial(subprocess.check_call, [sys.executable, "-c", s]) for name, s in scripts.items()
    }
    times = race(processes, partial(fresh_folder, "out"), check, runs=1)
    yield from against(f"{work} on distilgpt2, whole process", times, {peer: 0.5})


def save_models() -> None:
    rng = np.random.default_rng(0)
    for name, noise in (("base", 0), ("a", 0.01), ("b", 0.01)):
        source = bundle.ops.select(distilgpt2(), exclude="*.attn.bias")  # Masks, which the peers drop.
        bundle.save(
            f"{name}/", bundle.ops.map(lambda _, w, s=noise: w + s * rng.normal(size=w.shape), source)
        )


def run() -> Iterator[Row]:
    save_models()
    lora_model().save_pretrained("adapter")
    yield from compare("Fold LoRA", "fold_lora('base', 'adapter')", "peft", PEFT, 1)
    for method, recipe in recipes("base", "a", "b").items():
        yield from compare(
            f"`{method}`", f"recipe({recipe!r})", "mergekit", MERGEKIT.format(recipe=recipe), 0.8
        )
