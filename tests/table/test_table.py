import pytest
from hypothesis import given
from hypothesis import strategies as st

from bundle import CorruptError
from bundle._formats.bundle.table import Table, build_table, varint
from tests.support.handmade import snappy_table
from tests.support.simulated import Simulated

keys = st.one_of(
    st.binary(max_size=6), st.text("ab\0\xff", max_size=300).map(lambda text: text.encode("latin-1"))
)
tables = st.dictionaries(keys, st.binary(max_size=200), max_size=60)


def opened(data):
    return Table((Simulated({"/t": data}) / "t").open())


@given(tables, keys, st.sampled_from([1, 64, 1000, 262144]))
def test_round_trip(records, other, block_size):
    table = opened(build_table(records, block_size))
    assert list(table.records().items()) == sorted(records.items())
    for key in (*records, other):
        assert table.get(key) == records.get(key)


@given(tables.filter(bool))
def test_snappy_blocks(records):
    assert opened(snappy_table(records)).records() == records


def test_a_snappy_bomb_is_refused_before_it_is_allocated():
    with pytest.raises(CorruptError, match="claims to hold 2000000000"):
        opened(snappy_table({b"a": b"b"}, lambda _: varint.encode(2_000_000_000) + bytes(20)))


def test_a_lookup_reads_one_block():
    storage = Simulated({"/t": build_table({b"%06d" % n: bytes(50) for n in range(2000)}, 1000)})
    calls = []
    storage.on_call = calls.append
    table = Table((storage / "t").open())
    assert table.block_count > 100 and calls.count("read") == 2
    assert table.get(b"001234") == bytes(50) and calls.count("read") == 3


@given(st.integers(0, 2**64 - 1))
def test_varints(value):
    data = varint.encode(value)
    assert varint.decode(b"x" + data + b"y", 1) == (value, 1 + len(data))
