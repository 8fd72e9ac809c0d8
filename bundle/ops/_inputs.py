"""What an operation accepts."""

import os
from collections.abc import Mapping
from typing import Any

from bundle._api import opening
from bundle._core.source import Source
from bundle._state.memory import MemorySource
from bundle._storage import Options

Input = str | os.PathLike[str] | Mapping[Any, Any]


def as_source(given: Input, storage_options: Options) -> Source:
    if isinstance(given, Source):
        return given
    return (
        MemorySource.of(given)
        if isinstance(given, Mapping)
        else opening.open(given, storage_options=storage_options)
    )
