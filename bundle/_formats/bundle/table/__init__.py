"""A sorted table of byte keys and values, in LevelDB's layout. It knows nothing of tensors.

    data block...  metaindex block  top block  footer

Each block is followed by a compression byte and the masked CRC-32C of the block and that byte.
The top block has one record per data block: a key at or above the block's last, and its handle.
"""

from bundle._formats.bundle.table.builder import build_table
from bundle._formats.bundle.table.footer import has_magic
from bundle._formats.bundle.table.reader import Table, read_all
from bundle._formats.bundle.table.records import Records

__all__ = ["Records", "Table", "build_table", "has_magic", "read_all"]
