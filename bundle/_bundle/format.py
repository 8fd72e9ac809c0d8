from collections.abc import Collection, Mapping

from bundle._bundle import locate
from bundle._bundle.index import data_files_among
from bundle._bundle.reader import BundleTensors
from bundle._storage import Location
from bundle._transfer.formats import Format, Writer


def _among(_: Location, names: list[str]) -> Mapping[str, Collection[str]]:
    data = data_files_among(names)
    return {name: [f"{name}.index", *data[name]] for name in locate.bundles_among(names)}


def _writer() -> Writer:
    from bundle._bundle.saving import WRITER

    return WRITER


FORMAT = Format("bundle", BundleTensors, among=_among, writer=_writer)
