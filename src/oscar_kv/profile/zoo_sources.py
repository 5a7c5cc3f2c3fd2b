"""The places that can hold a Rotation Zoo: Hugging Face, ModelScope and a folder."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub

from oscar_kv.errors import OscarError
from oscar_kv.files import user_path

_REPOSITORIES = {"huggingface": "Zhongzhu/OSCAR-RotationZoo", "modelscope": "togethercomputer/OSCAR-RotationZoo"}
_ELSEWHERE = "or give a folder that holds a copy: `oscar-kv zoo pull MODEL --from FOLDER`"

Fetch = Callable[[str, Path], str | Path]  # a file of the Zoo and a folder for downloads, to the file on this machine


@dataclass(frozen=True)
class Source:
    name: str
    files: list[str]  # their paths inside the Zoo, with forward slashes
    fetch: Fetch


def open_source(name: str) -> Source:
    """List the Zoo that `--from` names."""
    prefix, _, repository = name.partition(":")
    if (hub := prefix.lower()) not in _REPOSITORIES:
        if not os.path.isdir(folder := user_path(name)):
            raise OscarError(f"There is no folder {name}. Use a folder, `huggingface` or `modelscope`.")
        return _folder(Path(os.path.abspath(folder)))
    repository = repository or _REPOSITORIES[hub]
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repository):
        raise OscarError(f"{repository!r} is not a repository's id. Write {hub}:OWNER/NAME.")
    with _explained(name := f"{hub}:{repository}"):
        files, fetch = _huggingface(repository) if hub == "huggingface" else _modelscope(repository)
    return Source(name, files, _explained(name)(fetch))


def _folder(root: Path) -> Source:
    """`root` holds the whole Zoo, one model's folder of it, or one calibration's."""
    one_model = any(root.glob("[kK]_*.*")) or any(root.glob("seq*_group*"))
    top = root.parent.parent if root.match("seq*_group*") else root.parent if one_model else root
    found = (file for depth in range(4) for file in root.glob("*/" * depth + "*.[pP][tT]"))
    return Source(str(root), [file.relative_to(top).as_posix() for file in found], lambda file, _: top / file)


def _huggingface(repository: str) -> tuple[list[str], Fetch]:
    client = huggingface_hub.HfApi()
    files = client.list_repo_files(repository)
    return files, lambda file, scratch: client.hf_hub_download(repository, file, local_dir=scratch)


def _modelscope(repository: str) -> tuple[list[str], Fetch]:
    # A few megabytes are not worth the client's search for a cloud region, which asks a metadata service.
    os.environ.setdefault("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")
    try:
        import modelscope_hub
    except ImportError as error:
        raise OscarError('ModelScope\'s client is not installed. Run `pip install ".[modelscope]"`.') from error
    client = modelscope_hub.HubApi()
    files = [file.path for file in client.list_repo_files(repository, "model")]
    return files, lambda file, scratch: client.download_file(repository, "model", file, local_dir=scratch)


@contextlib.contextmanager
def _explained(source: str) -> Iterator[None]:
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
