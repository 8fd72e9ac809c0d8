"""NumPy's .npz files: a zip of KEY.npy members, each a header and then the values."""

from bundle._formats.base import Format, Probe

SUFFIX, MEMBER_SUFFIX, MAGIC = ".npz", ".npy", b"\x93NUMPY"


def _claims(probe: Probe) -> bool:
    is_empty = probe.start.startswith(b"PK\5\6") and probe.name.endswith(SUFFIX)
    return is_empty or (probe.first_member or "").endswith(MEMBER_SUFFIX)


FORMAT = Format(
    "npz",
    f"{__name__}.reader:NpzTensors",
    _claims,
    lambda _, names: {name: () for name in names if name.endswith(SUFFIX)},
    (SUFFIX,),
    f"{__name__}.writer:WRITER",
)
