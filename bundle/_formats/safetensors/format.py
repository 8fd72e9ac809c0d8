from bundle._formats.base import Format, Writer
from bundle._formats.safetensors.layout import SUFFIX
from bundle._formats.safetensors.reader import SafetensorsTensors, has_header
from bundle._formats.weight_maps import INDEX_SUFFIX, is_json, models_among, read_weight_map
from bundle._storage import ReadFile


def _recognises(file: ReadFile, start: bytes) -> bool:
    if has_header(start):
        return True
    is_index = is_json(start) or file.name.endswith(INDEX_SUFFIX)
    return is_index and all(name.endswith(SUFFIX) for name in read_weight_map(file).values())


def _writer() -> Writer:
    from bundle._formats.safetensors.writer import WRITER

    return WRITER


FORMAT = Format(
    "safetensors",
    SafetensorsTensors,
    _recognises,
    lambda folder, names: models_among(folder, names, (SUFFIX,)),
    (SUFFIX, SUFFIX + INDEX_SUFFIX),
    _writer,
)
