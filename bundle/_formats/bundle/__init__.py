"""The tensor bundle: its index and entries, and how it is read, written and merged."""

from collections.abc import Collection, Mapping

from bundle._formats.base import Format
from bundle._formats.bundle.index import bundles_among, data_files_among
from bundle._storage import Location


def _among(_: Location, names: list[str]) -> Mapping[str, Collection[str]]:
    data = data_files_among(names)
    return {name: [f"{name}.index", *data[name]] for name in bundles_among(names)}


# It claims no file, because a bundle is named by a prefix.
FORMAT = Format(
    "bundle", f"{__name__}.reader:BundleTensors", among=_among, writer=f"{__name__}.saving:WRITER"
)
