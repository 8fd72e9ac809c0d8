"""A recipe's chat template: its own text, the commonest among its models, or one that it names."""

from collections import Counter
from collections.abc import Iterable

from bundle._core.reporting import unknown
from bundle._formats.weight_maps import read_json
from bundle._models.companions import text_of
from bundle._storage import Location

FILE = "chat_template.jinja"


def _turns(turn: str, prompt: str, start: str = "''") -> str:
    """Each argument is a Jinja expression."""
    return (
        "{{ " + start + " }}{% for m in messages %}{{ " + turn + " }}{% endfor %}"
        "{% if add_generation_prompt %}{{ " + prompt + " }}{% endif %}"
    )


_NAMED = {
    "chatml": _turns(
        r"'<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n'", r"'<|im_start|>assistant\n'"
    ),
    "llama3": _turns(
        r"'<|start_header_id|>' + m.role + '<|end_header_id|>\n\n' + m.content | trim + '<|eot_id|>'",
        r"'<|start_header_id|>assistant<|end_header_id|>\n\n'",
        "bos_token",
    ),
    "alpaca": _turns(
        r"{'user': '### Instruction:\n', 'assistant': '### Response:\n'}.get(m.role, '') + m.content | trim"
        r" + ('' if loop.last and not add_generation_prompt else '\n\n')",
        r"'### Response:\n'",
    ),
    "mistral": _turns(
        r"' ' + m.content + eos_token if m.role == 'assistant' else"
        r" (' [INST] ' if loop.first or loop.previtem.role != 'system' else '')"
        r" + m.content + ('\n\n' if m.role == 'system' else ' [/INST]')",
        "''",
        "bos_token",
    ),
    "exaone": _turns(
        r"'[|' + m.role + '|]' + m.content + ('\n' if m.role == 'user' else '[|endofturn|]\n')",
        "'[|assistant|]'",
        r"'' if messages[0].role == 'system' else '[|system|][|endofturn|]\n'",
    ),
}


def _template_in(folder: Location) -> str | None:
    if (folder / FILE).exists():
        return text_of(folder / FILE)
    settings = folder / "tokenizer_config.json"
    found = read_json(settings.open()).get("chat_template") if settings.exists() else None
    if isinstance(found, list):
        found = next((entry.get("template") for entry in found if entry.get("name") == "default"), None)
    return found


def chat_template(setting: str, folders: Iterable[Location]) -> str | None:
    if setting == "auto":
        found = Counter(template.strip() for template in map(_template_in, folders) if template)
        return max(found, key=found.__getitem__, default=None)
    if setting not in _NAMED and "{" not in setting:
        raise ValueError(unknown("chat_template", setting, ["auto", *_NAMED]))
    return _NAMED.get(setting, setting)
