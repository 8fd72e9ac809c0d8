"""Edits, as lazy views that `bundle.save` writes, and checks. Each takes a source, a path or a mapping."""

from bundle.ops._average import average
from bundle.ops._cast import cast
from bundle.ops._diff import diff
from bundle.ops._rename import rename
from bundle.ops._select import select
from bundle.ops._strip import strip_optimizer
from bundle.ops._verify import verify

__all__ = ["average", "cast", "diff", "rename", "select", "strip_optimizer", "verify"]
