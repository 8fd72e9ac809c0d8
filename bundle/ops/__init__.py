"""Edits, as lazy views that `bundle.save` writes, and checks. Each takes a source, a path or a mapping."""

from bundle.ops._cast import cast
from bundle.ops._diff import diff
from bundle.ops._lora.extraction import extract_lora
from bundle.ops._lora.several import fold_lora
from bundle.ops._merging.average import average
from bundle.ops._merging.combine import combine
from bundle.ops._merging.joining import concat, union
from bundle.ops._merging.map import map
from bundle.ops._partition import partition
from bundle.ops._recipes.planning import recipe
from bundle.ops._rename import rename
from bundle.ops._select import select
from bundle.ops._strip import strip_optimizer
from bundle.ops._translation.translate import translate
from bundle.ops._update import update
from bundle.ops._verify import verify

__all__ = [
    "average",
    "cast",
    "combine",
    "concat",
    "diff",
    "extract_lora",
    "fold_lora",
    "map",
    "partition",
    "recipe",
    "rename",
    "select",
    "strip_optimizer",
    "translate",
    "union",
    "update",
    "verify",
]
