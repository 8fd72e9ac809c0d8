"""DeepSpeed's ZeRO folders, which are read as the model's state dict.

Each rank's optimizer file has a flat part of the float32 weights. A model file names the parameters, in
their flat order, and has the buffers and the frozen weights.
"""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress

from bundle._core.errors import BundleError
from bundle._formats.base import Format
from bundle._state import tree as trees
from bundle._storage import Location

OPTIMIZER_FILE = re.compile(r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_(\d+)_optim_states\.pt")
MODEL_FILE = re.compile(r"(?:zero_pp_rank_(\d+)_)?mp_rank_(\d+)_model_states\.pt")
_FIRST_MODEL_FILE = "mp_rank_00_model_states.pt"


def _among(folder: Location, names: list[str]) -> Mapping[str, Collection[str]]:
    states = [name for name in names if name.endswith("_states.pt")]
    if any("zero_pp_rank_" in name for name in states) or (
        _FIRST_MODEL_FILE in states and _had_partitions(folder / _FIRST_MODEL_FILE)
    ):
        return {"*_states.pt": states}
    return {}


def _had_partitions(model_file: Location) -> bool:
    """Whether its config says that the float32 weights were in optimizer files, which are then lost."""
    from bundle._formats.torch.reader import TorchTensors

    with suppress(BundleError, OSError, LookupError, TypeError), TorchTensors(model_file) as tensors:
        root = trees.root_of(tensors)
        return bool(root["ds_config"]["zero_optimization"]["stage"] and root["param_shapes"])
    return False


FORMAT = Format("ZeRO", f"{__name__}.reader:open_zero", among=_among)
