"""A Hugging Face repository, read at one commit."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from huggingface_hub import HfApi, constants

from bundle._storage.backends.remote import RemoteReadFile, RemoteStorage
from bundle._storage.base import Listing, Location, ReadFile, Version


class HubStorage(RemoteStorage):
    """Files at a commit never change, so the client's cache stays true and a range needs no check."""

    def __init__(self, filesystem: Any, protocol: str) -> None:
        super().__init__(filesystem, protocol)
        self._commits: dict[tuple[str, ...], str] = {}

    def _pinned(self, path: str) -> str:
        try:
            found = self.filesystem.resolve_path(path)
        except FileNotFoundError:  # The client remembers a miss, though a tag may be made later.
            getattr(self.filesystem, "_repo_and_revision_exists_cache", {}).clear()
            raise
        branch = found.repo_type, found.repo_id, found.revision
        if branch not in self._commits:
            hub = HfApi(endpoint=self.filesystem.endpoint, token=self.filesystem.token)
            info = hub.repo_info(found.repo_id, repo_type=found.repo_type, revision=found.revision)
            self._commits[branch] = str(info.sha)
        kind = constants.REPO_TYPES_URL_PREFIXES.get(found.repo_type, "")
        return f"{kind}{found.repo_id}@{self._commits[branch]}/{found.path_in_repo}".rstrip("/")

    def _info(self, path: str) -> Any:
        return self.filesystem.info(self._pinned(path))

    def names(self, folder: str) -> list[str]:
        try:
            with self.requesting(folder):
                pinned = self._pinned(folder)
                return [self.split(p)[1] for p in self.filesystem.ls(pinned, detail=False) if p != pinned]
        except FileNotFoundError:
            return []

    def listing(self, folder: str) -> Listing:
        self._commits.clear()
        return super().listing(folder)

    def open(self, path: str) -> ReadFile:
        file = super().open(path)
        pinned = RemoteReadFile(self, self._pinned(path), file.version)
        pinned.name = file.name
        return pinned

    def fetch(self, path: str, version: Version, offset: int, buffer: memoryview) -> int:
        with self.filesystem.open(path, cache_type="none") as file:
            file.seek(offset)
            data = file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def guard(self, path: str) -> AbstractContextManager[None]:
        """None, since each claim would be a commit in the repository's history."""
        return nullcontext()

    def put_if(self, local: str, path: str, expected: Version | None) -> None:
        Location(self, path).expect(expected)
        self.put(local, path)

    def put(self, local: str, path: str) -> None:
        super().put(local, path)
        self._commits.clear()

    def remove(self, path: str) -> None:
        super().remove(path)
        self._commits.clear()

    def clone(self, source: str, target: str, durable: bool) -> bool:
        try:
            return super().clone(source, target, durable)
        finally:
            self._commits.clear()
