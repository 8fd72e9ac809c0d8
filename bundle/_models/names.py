"""The names under which transformers has known the same weight, in its files and in its modules."""

import re
from collections import Counter
from collections.abc import Iterable

from bundle._core.tensors import TensorInfo

HEAD = re.compile(
    r"(?:.*\.)?(?:lm_head(?:\.decoder|\.linear)?|embed_out|predictions\.decoder|vocab_projector)\.weight"
)
HEAD_BIAS = re.compile(r"(?:.*\.)?(?:lm_head|embed_out|predictions|vocab_projector|\w+\.decoder)\.bias")
# Every tensor of a language model's head, for which a classifier has no place.
OF_LANGUAGE_HEAD = re.compile(
    r"(lm_head|embed_out|cls\.predictions|vocab_(projector|transform|layer_norm))\."
)
TASK_HEAD = re.compile(r"(pre_classifier|classifier|classification_head|score|qa_outputs|logits_proj)\.")
EMBEDDING = re.compile(
    r"(?:.*\.)?(?:wte|embed_tokens|word_embeddings|embed_in|shared|tokens_embed|token_embedding|embeddings)\.weight"
)
_RECOMPUTED = re.compile(r"(.*\.)?(inv_freq|position_ids|masked_bias|(?P<mask>(attn|attention)\.bias))")
_CHANGES = {
    r"(?<![^.])(model|transformer|language_model|vision_model)\.": "",
    r"LayerNorm\.gamma$": "LayerNorm.weight",
    r"LayerNorm\.beta$": "LayerNorm.bias",
    r"\.block_sparse_moe\.": ".mlp.",
    r"^embed_out\.": "lm_head.",
    # Vision transformers.
    r"(?<![^.])encoder\.layer\.": "layers.",
    r"\.attention\.attention\.([qkv])(uery|ey|alue)\.": r".attention.\1_proj.",
    r"\.attention\.output\.dense\.": ".attention.o_proj.",
    r"\.intermediate\.dense\.": ".mlp.fc1.",
    r"\.output\.dense\.": ".mlp.fc2.",
}
_COMPILED = [(re.compile(old), new) for old, new in _CHANGES.items()]


def is_recomputed(key: str, info: TensorInfo) -> bool:
    """Whether a model computes it afresh. A causal mask is called a bias too, but a real one has one axis."""
    match = _RECOMPUTED.fullmatch(key)
    return match is not None and (not match["mask"] or len(info.shape) > 1)


class Spellings:
    """Finds a model's key from another spelling of it."""

    def __init__(self, keys: Iterable[str], model_type: object = None) -> None:
        self._keys, self._prefix = set(keys), f"{model_type}."
        common = {key: self._common(key) for key in self._keys}
        uses = Counter(common.values())
        self._by_common = {spelling: key for key, spelling in common.items() if uses[spelling] == 1}

    def _common(self, name: str) -> str:
        name = name.removeprefix(self._prefix)
        for old, new in _COMPILED:
            name = old.sub(new, name)
        return name

    def find(self, name: str) -> str | None:
        return name if name in self._keys else self._by_common.get(self._common(name))
