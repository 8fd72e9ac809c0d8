"""Reads scattered rows of a piece. Each block that holds one, or else the whole piece, is read once."""

from functools import partial
from itertools import islice, pairwise

import numpy as np

from bundle._core import ragged
from bundle._core.dtypes import Array
from bundle._core.parallel import run_all
from bundle._transfer.fetcher import Fetcher
from bundle._transfer.pieces import Piece


def rows_of(fetcher: Fetcher, wanted: list[tuple[Piece, Array]]) -> list[Array]:
    """For each piece, the bytes of those of its rows, which are distinct and in rising order."""
    results, jobs, checks = [], [], []
    step = fetcher.storage.read_size * fetcher.storage.reads_per_job
    for piece, rows in wanted:
        width = piece.size // piece.shape[0]
        results.append(out := np.empty(len(rows) * width, np.uint8))
        starts = rows * width
        for run in _runs(fetcher, piece, starts, width):
            first = run.offset - piece.offset
            spans = [(at, min(at + step, first + run.size)) for at in range(first, first + run.size, step)]
            jobs += [partial(_read, fetcher, piece, span, starts, width, out) for span in spans]
            checks.append((run, len(spans)))
    found = iter(run_all(jobs, fetcher.threads))
    for run, count in checks:
        parts = list(islice(found, count))
        if fetcher.crc:
            fetcher.expect(run, fetcher.crc.join(parts))
    return results


def _runs(fetcher: Fetcher, piece: Piece, starts: Array, width: int) -> list[Piece]:
    """Those parts of the piece that hold the rows, each with its checksum if the piece has one."""
    is_checked = fetcher.crc and piece.crc is not None
    blocks = piece.block_runs(fetcher.crc) if fetcher.crc and is_checked else []
    if is_checked and not blocks:
        return [piece]
    unit = blocks[0][1] if blocks else fetcher.storage.max_gap
    lows, highs = starts // unit, (starts + width - 1) // unit + 1
    is_first = np.append(True, lows[1:] > highs[:-1])
    return [
        piece._replace(
            offset=piece.offset + low * unit,
            size=min(high * unit, piece.size) - low * unit,
            crc=fetcher.crc.join(blocks[low:high]) if fetcher.crc and blocks else None,
        )
        for low, high in zip(lows[is_first].tolist(), highs[np.roll(is_first, -1)].tolist(), strict=True)
    ]


def _read(
    fetcher: Fetcher, piece: Piece, span: tuple[int, int], starts: Array, width: int, out: Array
) -> tuple[int, int]:
    """Returns the CRC and the size of that span of the piece."""
    (first, stop), crc = span, 0
    scratch = np.empty(min(stop - first, fetcher.storage.read_size), np.uint8)
    edges, memory, into = np.append(np.arange(first, stop, len(scratch)), stop), scratch.data, out.data
    lows, highs = (
        starts.searchsorted(edges[:-1] - width + 1).tolist(),
        starts.searchsorted(edges[1:]).tolist(),
    )
    for (at, end), low, high in zip(pairwise(edges.tolist()), lows, highs, strict=True):
        crc = fetcher.read_into(piece, at, memory[: end - at], crc)
        if high - low > ragged.FEW:  # Only the first and the last can be cut.
            inner = ragged.windows(scratch, width)[starts[low + 1 : high - 1] - at]
            out[(low + 1) * width : (high - 1) * width] = inner.view(np.uint8)
        for row in (low, high - 1) if high - low > ragged.FEW else range(low, high):
            start = starts.item(row)
            begin, finish, shift = max(start, at), min(start + width, end), row * width - start
            into[begin + shift : finish + shift] = memory[begin - at : finish - at]
    return crc, stop - first
