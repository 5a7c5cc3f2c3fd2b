"""A replay's folder. `run.json` has its settings, and `answers/CACHE/` a file for each request, named by its hash."""

import json
from pathlib import Path
from typing import Any

import msgspec

from oscar_eval import folders
from oscar_eval.replay.answers import Answer
from oscar_eval.replay.requests import Logged
from oscar_kv.errors import OscarError
from oscar_kv.files import write_atomically

FORMAT_VERSION = 1
_FORMAT = "oscar-kv replay"


class Folder:
    """Settings that no answer depends on yet are forgotten, so that a failed start can be tried with others."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings: dict[str, Any] = {}
        self.caches: dict[str, dict[str, Any]] = {}
        if not (path / "run.json").exists():
            return
        with folders.manifest(path, _FORMAT, FORMAT_VERSION) as stored:
            self.caches = {name: dict(own) for name, own in stored["caches"].items() if self.has_answers(name)}
            self.settings = dict(stored["settings"]) if self.caches else {}

    def describe(self, settings: dict[str, Any], cache: str | None = None) -> None:
        """Store settings of the run or of one cache, unless answers to others are here."""
        if cache is None:
            self.settings = folders.merged("The run", self.path, self.settings, settings)
        else:
            self.caches[cache] = folders.merged(f"The cache {cache}", self.path, self.caches.get(cache, {}), settings)
        manifest = {"format": _FORMAT, "version": FORMAT_VERSION, "settings": self.settings, "caches": self.caches}
        write_atomically(self.path / "run.json", json.dumps(manifest, indent=1) + "\n")

    def profile_path(self, cache: str) -> Path:
        return folders.profile_path(self.path, cache)

    def has_answers(self, cache: str) -> bool:
        return any((self.path / "answers" / cache).glob("*.json"))

    def has(self, cache: str, request: Logged) -> bool:
        return self._file(cache, request).exists()

    def read(self, cache: str, request: Logged) -> Answer:
        try:
            return msgspec.json.decode((file := self._file(cache, request)).read_bytes(), type=Answer)
        except (OSError, msgspec.DecodeError) as error:
            raise OscarError(f"Cannot read {file} ({error}). Delete it, and it is made again.") from error

    def write(self, cache: str, request: Logged, answer: Answer) -> None:
        write_atomically(self._file(cache, request), msgspec.json.encode(answer))

    def _file(self, cache: str, request: Logged) -> Path:
        return self.path / "answers" / cache / f"{request.key}.json"
