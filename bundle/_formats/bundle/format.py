from collections.abc import Collection, Mapping

from bundle._checkpoint import identify as locate
from bundle._formats.base import Format, Writer
from bundle._formats.bundle.index import data_files_among
from bundle._formats.bundle.reader import BundleTensors
from bundle._storage import Location


def _among(_: Location, names: list[str]) -> Mapping[str, Collection[str]]:
    data = data_files_among(names)
    return {name: [f"{name}.index", *data[name]] for name in locate.bundles_among(names)}


def _writer() -> Writer:
    from bundle._formats.bundle.saving import WRITER

    return WRITER


FORMAT = Format("bundle", BundleTensors, among=_among, writer=_writer)
