"""Lists the modules that the installed transformers keeps in float32, for a cast to leave alone."""

import importlib
import json
import sys
from contextlib import suppress
from pathlib import Path

import transformers

TARGET = Path(__file__).parent.parent / "bundle/ops/_float32_modules.json"
LISTS = {"always": "_keep_in_fp32_modules_strict", "below_bfloat16": "_keep_in_fp32_modules"}


def main() -> None:
    table: dict[str, dict[str, set[str]]] = {name: {} for name in LISTS}
    for file in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        if "_keep_in_fp32_modules" not in file.read_text():
            continue
        with suppress(ImportError):  # A few need a package that is not installed.
            module = importlib.import_module(f"transformers.models.{file.parent.name}.{file.stem}")
            for cls in vars(module).values():
                if isinstance(cls, type) and (
                    kind := getattr(getattr(cls, "config_class", None), "model_type", "")
                ):
                    for name, attribute in LISTS.items():
                        if modules := getattr(cls, attribute, None):
                            table[name].setdefault(kind, set()).update(modules)
    parts = [
        f' "{name}": {{\n'
        + ",\n".join(f'  "{kind}": {json.dumps(sorted(own[kind]))}' for kind in sorted(own))
        + "\n }"
        for name, own in table.items()
    ]
    text = "{\n" + ",\n".join(parts) + "\n}\n"
    if "--check" not in sys.argv:
        TARGET.write_text(text)
    elif text != TARGET.read_text():
        sys.exit(f"{TARGET.name} is out of date: run tools/generate_float32_modules.py")


if __name__ == "__main__":
    main()
