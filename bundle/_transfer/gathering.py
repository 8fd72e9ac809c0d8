"""Reads the pieces of many small tensors in few calls, checks them, and lays them end to end."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import numpy as np

from bundle._core import ragged
from bundle._core.batching import runs_within
from bundle._core.dtypes import Array
from bundle._core.parallel import run_all
from bundle._transfer.catalog import NO_CRC, Catalog, Pieces
from bundle._transfer.fetcher import Fetcher

_ROUND = 8  # Reads of the storage's size that are in memory at once.


def gather(fetcher: Fetcher, catalog: Catalog, on_damage: Callable[[int], None], keeps: bool = True) -> Array:
    """The tensors' bytes, in the catalog's order. `on_damage` raises for the tensor of that row."""
    pieces = catalog.own_pieces()
    order = np.lexsort((pieces.offsets, pieces.files))
    pieces, owners = pieces.rows(order), np.arange(len(catalog.counts)).repeat(catalog.counts)[order]
    targets = ragged.starts_of(catalog.sizes)[owners]
    gathered = np.empty(int(catalog.sizes.sum()) if keeps else 0, np.uint8)
    for rows, firsts, spans in _rounds(fetcher, pieces):
        chosen, origins = pieces.rows(rows), ragged.starts_of(spans)
        starts = chosen.offsets + (origins - chosen.offsets[firsts]).repeat(
            np.diff(firsts, append=len(chosen.files))
        )
        places, sources, lengths = chosen.runs(starts, targets[rows])
        shift = int(places[0] - sources[0]) if len(places) else -1
        # If the files hold them just as they are wanted, they are read into their place.
        is_direct = (
            keeps and shift >= 0 and spans.sum() == chosen.sizes.sum() and (places - sources == shift).all()
        )
        memory = gathered[shift : shift + spans.sum()] if is_direct else np.empty(spans.sum(), np.uint8)
        buffers = list(map(memory.data.__getitem__, map(slice, origins.tolist(), (origins + spans).tolist())))
        _read(fetcher, catalog, chosen.files[firsts], chosen.offsets[firsts].tolist(), buffers)
        if fetcher.crc:
            is_damaged = (fetcher.crc.of_runs(memory, starts, chosen.sizes) != chosen.crcs) & (
                chosen.crcs != NO_CRC
            )
            for row in owners[rows][is_damaged][:1].tolist():
                on_damage(row)
        if keeps and not is_direct:
            ragged.copy_runs(gathered, places, memory, sources, lengths)
    return gathered


def _rounds(fetcher: Fetcher, pieces: Pieces) -> Iterator[tuple[slice, Array, Array]]:
    """Each gives a run of the pieces, those of them with which a read starts, and the size of each read."""
    storage, offsets, ends = fetcher.storage, pieces.offsets, pieces.offsets + pieces.sizes
    is_first = np.ones(len(offsets), bool)
    is_first[1:] = (pieces.files[1:] != pieces.files[:-1]) | (offsets[1:] > ends[:-1] + storage.max_gap)
    if not len(offsets):
        return
    blocks = (offsets - offsets[is_first][is_first.cumsum() - 1]) // storage.read_size
    is_first[1:] |= blocks[1:] != blocks[:-1]
    firsts = np.flatnonzero(is_first)
    spans, edges = np.maximum.reduceat(ends, firsts) - offsets[firsts], np.append(firsts, len(offsets))
    for reads in runs_within(spans, _ROUND * storage.read_size):
        yield slice(edges[reads.start], edges[reads.stop]), firsts[reads] - firsts[reads.start], spans[reads]


def _read(
    fetcher: Fetcher, catalog: Catalog, files: Array, offsets: list[int], buffers: list[memoryview]
) -> None:
    """On a store, each read is a request, and they go side by side."""
    threads = fetcher.storage.min_threads
    starts = range(len(files)) if threads > 1 else np.flatnonzero(np.diff(files, prepend=-1)).tolist()

    def read(start: int, stop: int) -> None:
        fetcher.file(catalog.file_ids[files[start]]).read_each_into(offsets[start:stop], buffers[start:stop])

    run_all([partial(read, *run) for run in pairwise([*starts, len(files)])], threads)
