"""Reads the YAML files that users write: rules and recipes."""

import os
from collections import Counter
from typing import Any

from bundle._storage import Options, resolve

_MAX_SIZE = 4 << 20
_MAX_VALUES = 1_000_000  # Once its aliases are expanded.


def read_yaml(path: str | os.PathLike[str], storage_options: Options = None) -> tuple[Any, bytes]:
    """The document, and the file as it is."""
    import yaml

    file = resolve(path, storage_options).open()
    if file.size > _MAX_SIZE:
        raise ValueError(f"{file.name}: its {file.size} bytes are past the limit of {_MAX_SIZE}")
    data = file.read(0, file.size)
    try:
        pending, count = [yaml.compose(data, yaml.SafeLoader)], 0
        while pending:
            if (count := count + 1) + len(pending) > _MAX_VALUES:
                raise ValueError(f"{file.name}: its aliases expand to more than {_MAX_VALUES:,} values")
            if isinstance(node := pending.pop(), yaml.MappingNode):
                pending += [part for pair in node.value for part in pair]
                keys = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
                if twice := [key for key, uses in keys.items() if uses > 1 and key != "<<"]:
                    raise ValueError(
                        f"{file.name}, line {node.start_mark.line + 1}: {twice[0]!r} is given twice"
                    )
                for key, value in node.value:
                    if key.value == "to" and value.tag.endswith(":null") and not value.value:
                        where = f"{file.name}, line {key.start_mark.line + 1}"
                        raise ValueError(
                            f"{where}: `to:` is blank; give a name, or `null` to drop the tensor"
                        )
            elif isinstance(node, yaml.SequenceNode):
                pending += node.value
        return yaml.safe_load(data), data
    except (yaml.YAMLError, RecursionError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        where = f", line {mark.line + 1}" if mark else ""
        hint = (
            "; put a name that has braces in quotes" if "{" in ((mark and mark.get_snippet()) or "") else ""
        )
        raise ValueError(f"{file.name}{where}: this is not valid YAML ({problem or error}){hint}") from None
