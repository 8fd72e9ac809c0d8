import signal
import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bundle._core import region
from bundle._core.checksum import CRC32, CRC32C, mask, unmask
from bundle._core.parallel import run_all
from bundle._core.tiling import Tiling, find_gap
from tests.support.samples import posix_only

spans = st.tuples(st.integers(0, 11), st.integers(1, 12)).map(lambda s: (s[0], min(12, s[0] + s[1])))


@pytest.mark.parametrize("crc", [CRC32, CRC32C])
@given(st.lists(st.binary(max_size=300), max_size=6))
def test_joined_crcs_equal_the_crc_of_the_whole(crc, runs):
    assert crc.join((crc.update(run, 0), len(run)) for run in runs) == crc.update(b"".join(runs), 0)


@given(st.integers(0, 2**32 - 1))
def test_masking_is_reversible(crc):
    assert unmask(mask(crc)) == crc


@given(st.lists(spans, max_size=3), st.integers(1, 200))
def test_blocks_walk_a_box_in_row_major_order(box, limit):
    numbers = np.arange(12 ** len(box)).reshape((12,) * len(box))
    runs = [numbers[region.index(block)].ravel() for block in region.chunks(tuple(box), limit)]
    assert max(map(len, runs)) <= limit
    assert np.array_equal(np.concatenate(runs), numbers[region.index(tuple(box))].ravel())


@given(st.lists(st.tuples(spans, spans), max_size=12))
def test_overlaps_and_gaps_agree_with_painting(boxes):
    tiling, painted = Tiling(), np.zeros((12, 12), bool)
    for box in boxes:
        overlaps = painted[region.index(box)].any()
        assert bool(tiling.meeting(box)) == overlaps
        if not overlaps:
            tiling.add(box)
            painted[region.index(box)] = True
    gap = find_gap(tiling.boxes, region.whole((12, 12)))
    assert painted.all() if gap is None else region.volume(gap) and not painted[region.index(gap)].any()


def test_a_failed_job_is_raised_only_when_none_is_running():
    running = []

    def job(number):
        running.append(number)
        try:
            return np.sort(np.arange(50_000)[::-1]) if number != 5 else 1 // 0
        finally:
            running.remove(number)

    with pytest.raises(ZeroDivisionError):
        run_all([lambda n=n: job(n) for n in range(40)], 4)
    assert not running


@posix_only
def test_ctrl_c_is_raised_only_when_no_job_is_running():
    started, finished = threading.Event(), []

    def job():
        if threading.current_thread() is threading.main_thread():
            started.wait()
            return
        started.set()
        for _ in range(2):
            time.sleep(0.05)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.05)
        finished.append(True)

    with pytest.raises(KeyboardInterrupt):
        run_all([job, job], 2)
    assert finished
