"""The libraries that parse other trainers' files, which are installed only by those who need them."""

from importlib import import_module
from typing import Any

from bundle._core.errors import UnsupportedError


def library(module: str, extra: str, subject: object) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise UnsupportedError(
            f"reading {subject} needs {module}; install it with: pip install 'tensorbundle[{extra}]'"
        ) from None
