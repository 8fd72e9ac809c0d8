"""DeepSpeed's ZeRO folders, which are read as the model's state dict.

Each rank's optimizer file has a flat part of the float32 weights. A model file names the parameters, in
their flat order, and has the buffers and the frozen weights.
"""

import re
from collections.abc import Collection, Mapping

from bundle._formats.base import Format
from bundle._storage import Location

OPTIMIZER_FILE = re.compile(r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_(\d+)_optim_states\.pt")
MODEL_FILE = re.compile(r"(?:zero_pp_rank_(\d+)_)?mp_rank_(\d+)_model_states\.pt")


def _among(_: Location, names: list[str]) -> Mapping[str, Collection[str]]:
    if not any("zero_pp_rank_" in name and name.endswith("_states.pt") for name in names):
        return {}
    return {"*_states.pt": [name for name in names if name.endswith("_states.pt")]}


FORMAT = Format("ZeRO", f"{__name__}.reader:open_zero", among=_among)
