"""The third storage: it fails at any chosen call, and forgets what was not synced."""

import errno
import itertools
import random
from dataclasses import dataclass, field

from bundle._core.errors import OverwrittenError
from bundle._storage import Location, ReadFile, Storage, WriteFile
from bundle._storage.base import Listing, conflict

_serial = itertools.count()
_ANY = object()


@dataclass(eq=False)
class _Inode:
    data: bytearray = field(default_factory=bytearray)
    synced: bytes = b""
    number: int = field(default_factory=lambda: next(_serial))


class _Content(bytes):
    """A file's bytes in an image. Its inode's number survives a crash too."""

    @classmethod
    def of(cls, data, inode):
        content = cls(data)
        content.number = inode.number
        return content


class _Reading(ReadFile):
    def __init__(self, storage, path):
        self._storage, self._inode, self.name = storage, storage.files[path], path
        self.size = len(self._inode.data)
        # A store's tag is a hash of the content, so an equal file that is written again looks unchanged.
        self.version = (self.size, hash(bytes(self._inode.data)) if storage.is_store else self._inode.number)

    def _fill(self, offset, buffer):
        self._storage.tick("read")
        if self._storage.is_store and self._storage.peek(self.name) != self.version:
            raise OverwrittenError.at(self.name)
        data = self._inode.data[offset : offset + len(buffer)]
        buffer[: len(data)] = data
        return len(data)


class _Writing(WriteFile):
    def __init__(self, storage, path, durable, expected=_ANY):
        self._expected = expected
        self._storage, self._path, self._durable, self._inode = storage, path, durable, _Inode()
        if not storage.is_store:
            storage.assign({path: self._inode})

    def write_at(self, offset, data):
        self._storage.tick("write")
        content = self._inode.data
        content.extend(bytes(max(0, offset - len(content))))
        content[offset : offset + len(data)] = data

    def finish(self):
        self._storage.tick("finish")
        if self._durable or self._storage.is_store:
            self._inode.synced = bytes(self._inode.data)
        if self._storage.is_store:
            self._storage.expect(self._path, self._expected)
            self._storage.assign({self._path: self._inode})
            self.version = self._storage.peek(self._path)

    def discard(self):
        pass


class Simulated(Storage):
    """`on_call(name)` runs before each call takes effect, and may raise or look at `crash_images`."""

    def __init__(self, image=None, kind="links"):
        self.kind, self.is_store = kind, kind == "store"
        self.files = {
            path: _Inode(bytearray(data), data, getattr(data, "number", next(_serial)))
            for path, data in (image or {}).items()
        }
        self.on_call = lambda name: None
        self._durable, self._pending, self._locks = dict(self.files), [], set()

    def __truediv__(self, path):
        return Location(self, f"/{path}")

    def tick(self, name):
        self.on_call(name)

    def assign(self, change):
        """One atomic change of names. It survives a power loss only once its folder is synced."""
        _apply(self.files, change)
        if self.is_store:
            _apply(self._durable, change)
        else:
            self._pending.append(change)

    def image(self):
        """What a kill leaves."""
        return {path: _Content.of(inode.data, inode) for path, inode in self.files.items()}

    def crash_images(self):
        """What a power loss may leave: any of the unsynced changes of names, and no unsynced data."""
        count = len(self._pending)
        if count <= 6:
            choices = list(itertools.product((False, True), repeat=count))
        else:
            rng = random.Random(count)
            choices = [
                [(at == one) == alone for at in range(count)] for one in range(-1, count) for alone in (0, 1)
            ]
            choices += [[rng.random() < 0.5 for _ in range(count)] for _ in range(24)]
        for kept in choices:
            names = dict(self._durable)
            for change in itertools.compress(self._pending, kept):
                _apply(names, change)
            yield {path: _Content.of(inode.synced, inode) for path, inode in names.items()}

    def _existing(self, path):
        if path not in self.files:
            raise FileNotFoundError(errno.ENOENT, "No such file", path)
        return self.files[path]

    def _expect_new(self, path):
        if path in self.files and not self.is_store:
            raise FileExistsError(errno.EEXIST, "File exists", path)

    def open(self, path):
        self.tick("open")
        self._existing(path)
        return _Reading(self, path)

    def version(self, path):
        self.tick("version")
        return self.peek(path)

    def is_folder(self, path):
        return not self.is_store and any(name.startswith(f"{path.rstrip('/')}/") for name in self.files)

    def peek(self, path):
        return _Reading(self, path).version if path in self.files else None

    def expect(self, path, version):
        if version is not _ANY and self.peek(path) != version:
            raise conflict(Location(self, path))

    def listing(self, folder):
        names = self.names(folder)
        return Listing(
            names, {name: self.peek(self.join(folder, name)) for name in names} if self.is_store else {}
        )

    def create_if(self, path, expected):
        self.tick("create")
        return _Writing(self, path, True, expected)

    def clone_if_absent(self, source, target):
        self.tick("clone")
        inode = self._existing(source)
        self.expect(target, None)
        self.assign({target: inode})
        return self.peek(target)

    def remove_if(self, path, expected):
        self.tick("remove")
        if matches := self.peek(path) in (None, expected):
            self.assign({path: None})
        return matches

    def names(self, folder):
        self.tick("names")
        start = folder.rstrip("/") + "/"
        return sorted({path[len(start) :].partition("/")[0] for path in self.files if path.startswith(start)})

    def create(self, path, durable):
        self.tick("create")
        self._expect_new(path)
        return _Writing(self, path, durable)

    def remove(self, path):
        self.tick("remove")
        if path in self.files:
            self.assign({path: None})

    def clone(self, source, target, durable):
        self.tick("clone")
        inode = self._existing(source)
        if self.kind == "no links":
            return False
        self._expect_new(target)
        if durable:
            inode.synced = bytes(inode.data)
        self.assign({target: inode})
        return True

    def rename(self, source, target):
        assert not self.is_store
        self.tick("rename")
        self.assign({source: None, target: self._existing(source)})

    def sync_folder(self, folder):
        self.tick("sync")
        for change in [c for c in self._pending if self.split(next(iter(c)))[0] == folder]:
            _apply(self._durable, change)
            self._pending.remove(change)

    def probe(self, path):
        self.tick("probe")
        return None if path in self._locks else lambda: None

    def lock(self, path):
        self.tick("lock")
        self._locks.add(path)
        self.assign({path: _Inode()})

        def release():
            try:
                self.remove(path)
            finally:
                self._locks.remove(path)

        return release


def _apply(names, change):
    for path, inode in change.items():
        if inode is None:
            names.pop(path, None)
        else:
            names[path] = inode
