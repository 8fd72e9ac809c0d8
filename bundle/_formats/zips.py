"""The directory of a zip file, for the formats that are made of one."""

import struct
import zipfile

from bundle._storage import ReadFile
from bundle._storage.stream import Stream


def members_of(file: ReadFile) -> list[zipfile.ZipInfo]:
    try:
        return zipfile.ZipFile(Stream(file)).infolist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError, struct.error) as error:
        if isinstance(error.__context__, OSError):  # zipfile takes a failed read for a bad file.
            raise error.__context__ from None
        problem = f"its zip directory is missing or damaged; the file may be cut short ({error})"
        raise file.damaged(problem) from None
