"""PyTorch's files: zips and pickles, which are read without running anything that they name."""

from bundle._formats.base import Format, Probe
from bundle._formats.weight_maps import indexed_suffix, models_among

_LEGACY_MAGIC = bytes.fromhex("6cfc9c46f9206aa85019")
_NAMES = (".bin", ".pt", ".pth", ".ckpt", ".pth.tar")


def is_torch_archive(members: list[str]) -> bool:
    return any("data.pkl" in name or name.endswith("/version") for name in members)


def _claims(probe: Probe) -> bool:
    start, first = probe.start, probe.first_member
    if first is not None:  # A DCP shard is several such archives, end to end.
        is_ours = is_torch_archive([first]) or first.endswith("/data/0") or is_torch_archive(probe.members)
        return is_ours and not probe.name.endswith(".distcp")
    is_legacy = start.startswith(b"\x80") and _LEGACY_MAGIC in start
    return is_legacy or start[4:8] == b"PTMF" or indexed_suffix(probe) in _NAMES


FORMAT = Format(
    "torch",
    f"{__name__}.sharded:open_torch",
    _claims,
    lambda folder, names: models_among(folder, names, _NAMES),
    (".pt", ".pth", ".pth.tar"),
    f"{__name__}.writer:WRITER",
)
