"""Writes down what the installed transformers knows of each model type, for users who lack it."""

import importlib
import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers
from transformers.conversion_mapping import _build_checkpoint_conversion_mapping

TARGET = Path(__file__).parent.parent / "bundle/_models/model_types.json"
FLOAT32_LISTS = {"float32": "_keep_in_fp32_modules_strict", "not_float16": "_keep_in_fp32_modules"}
OF_EXPERTS = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])


def float32_modules() -> Iterator[tuple[str, str, list[str]]]:
    for file in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        if "_keep_in_fp32_modules" not in file.read_text():
            continue
        with suppress(ImportError):  # A few need a package that is not installed.
            module = importlib.import_module(f"transformers.models.{file.parent.name}.{file.stem}")
            for cls in vars(module).values():
                kind = isinstance(cls, type) and getattr(getattr(cls, "config_class", None), "model_type", "")
                for field, attribute in FLOAT32_LISTS.items() if kind else ():
                    yield kind, field, getattr(cls, attribute, None) or []


def described(conversions: list[Any]) -> dict[str, list[Any]]:
    """Renamings and even splits of rows can be followed. Any other change of a weight can only be named."""
    facts = defaultdict[str, list[Any]](list)
    for conversion in conversions:
        sources, targets = conversion.source_patterns, conversion.target_patterns
        operations = getattr(conversion, "operations", [])
        names = [type(operation).__name__ for operation in operations]
        if type(conversion).__name__ in ("WeightRenaming", "PrefixChange"):
            facts["renamed"] += [[source, targets[0]] for source in sources]
        elif names == ["Chunk"] and vars(operations[0]) == {"dim": 0, "num_shards_attribute": None}:
            facts["split"].append([sources[0], targets])
        elif names not in OF_EXPERTS:
            facts["rearranged"] += sources
    return facts


def table() -> dict[str, dict[str, Any]]:
    """By model type. The conversions of a class with a head are under the name of the class."""
    found = defaultdict[str, dict[str, Any]](dict)
    for kind in transformers.CONFIG_MAPPING.keys():
        ties = getattr(transformers.CONFIG_MAPPING[kind], "tie_word_embeddings", None)
        if isinstance(ties, bool):
            found[kind]["ties"] = ties
    for kind, field, modules in float32_modules():
        if modules:
            found[kind][field] = sorted({*found[kind].get(field, ()), *modules})
    conversions = _build_checkpoint_conversion_mapping()
    for name, own in conversions.items():
        if name.endswith("Model"):
            kind = getattr(getattr(getattr(transformers, name, None), "config_class", None), "model_type", "")
            found[kind or name] |= {f"body_{field}": rules for field, rules in described(own).items()}
        elif name != "legacy":
            found[name] |= described(own)
    return {name: found[name] for name in sorted(found) if found[name]}


def main() -> None:
    lines = (f"{json.dumps(name)}: {json.dumps(facts, sort_keys=True)}" for name, facts in table().items())
    text = "{\n" + ",\n".join(lines) + "\n}\n"
    if "--check" not in sys.argv:
        TARGET.write_text(text)
    elif text != TARGET.read_text():
        sys.exit(f"{TARGET.name} is out of date: run tools/generate_model_types.py")


if __name__ == "__main__":
    main()
