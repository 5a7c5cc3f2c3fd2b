"""The places that can hold a Rotation Zoo: Hugging Face, ModelScope and a folder."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from oscar_kv.errors import OscarError
from oscar_kv.files import user_path

_REPOSITORIES = {"huggingface": "Zhongzhu/OSCAR-RotationZoo", "modelscope": "togethercomputer/OSCAR-RotationZoo"}
_ELSEWHERE = "or give a folder that holds a copy: `oscar-kv zoo pull MODEL --from FOLDER`"


class Source(Protocol):
    def files(self) -> list[str]:
        """Every file's path inside the Zoo, with forward slashes."""

    def fetch(self, file: str, scratch: Path) -> Path:
        """One of `files` on this machine; a download goes under `scratch`."""


def open_source(name: str) -> Source:
    hub, _, repository = name.partition(":")
    if hub.lower() not in _REPOSITORIES:
        if not os.path.isdir(folder := user_path(name)):
            raise OscarError(f"There is no folder {name}. Use a folder, `huggingface` or `modelscope`.")
        return Folder(Path(os.path.abspath(folder)))
    repository = repository or _REPOSITORIES[hub.lower()]
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repository):
        raise OscarError(f"{repository!r} is not a repository's id. Write {hub}:OWNER/NAME.")
    return HuggingFace(repository) if hub.lower() == "huggingface" else ModelScope(repository)


@dataclass(frozen=True)
class Folder:
    root: Path

    def __str__(self) -> str:
        return str(self.root)

    def files(self) -> list[str]:
        top, found = self._top(), (f for depth in range(4) for f in self.root.glob("*/" * depth + "*.[pP][tT]"))
        return [file.relative_to(top).as_posix() for file in found]

    def fetch(self, file: str, scratch: Path) -> Path:
        return self._top() / file

    def _top(self) -> Path:
        """The folder above the models' own, since people also give one model's, or one calibration's."""
        if self.root.match("seq*_group*"):
            return self.root.parent.parent
        one_model = any(self.root.glob("[kK]_*.*")) or any(self.root.glob("seq*_group*"))
        return self.root.parent if one_model else self.root


@dataclass(frozen=True)
class HuggingFace:
    repository: str

    def __str__(self) -> str:
        return f"huggingface:{self.repository}"

    def files(self) -> list[str]:
        import huggingface_hub

        with _explained(self):
            return huggingface_hub.HfApi().list_repo_files(self.repository)

    def fetch(self, file: str, scratch: Path) -> Path:
        import huggingface_hub

        with _explained(self):
            return Path(huggingface_hub.HfApi().hf_hub_download(self.repository, file, local_dir=scratch))


@dataclass(frozen=True)
class ModelScope:
    repository: str

    def __str__(self) -> str:
        return f"modelscope:{self.repository}"

    def files(self) -> list[str]:
        with _explained(self):
            return [file.path for file in self._client().list_repo_files(self.repository, "model")]

    def fetch(self, file: str, scratch: Path) -> Path:
        with _explained(self):
            return Path(self._client().download_file(self.repository, "model", file, local_dir=scratch))

    @staticmethod
    def _client() -> Any:
        # A few megabytes are not worth the client's search for a cloud region, which asks a metadata service.
        os.environ.setdefault("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")
        try:
            import modelscope_hub
        except ImportError as error:
            raise OscarError('ModelScope\'s client is not installed. Run `pip install ".[modelscope]"`.') from error
        return modelscope_hub.HubApi()


@contextlib.contextmanager
def _explained(source: Source) -> Iterator[None]:
    try:
        yield
    except OscarError:
        raise
    except Exception as error:  # the two clients, and the HTTP libraries under them, share no base class
        status = getattr(error, "status_code", None) or getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            cause, fix = f"it is missing or private (HTTP {status})", "Check the id and your login"
        else:
            cause, fix = str(error).strip().partition("\n")[0][:200].rstrip("."), "Check the network"
        raise OscarError(
            f"Cannot read the Zoo at {source}: {cause or type(error).__name__}. {fix}, {_ELSEWHERE}."
        ) from error
