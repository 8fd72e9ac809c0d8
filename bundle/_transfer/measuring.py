"""The size and the CRC-32C of a whole file."""

from bundle._core.checksum import crc32c
from bundle._core.parallel import stop_if_cancelled
from bundle._storage import Location


def measured(location: Location) -> list[int]:
    file, buffer, crc = location.open(), memoryview(bytearray(location.storage.read_size)), 0
    for at in range(0, file.size, len(buffer)):
        stop_if_cancelled()
        file.read_into(at, chunk := buffer[: file.size - at])
        crc = crc32c(chunk, crc)
    return [file.size, crc]
