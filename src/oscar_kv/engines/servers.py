"""The server engines, as commands start them. Importing this loads nothing heavy."""

import importlib.util
from dataclasses import dataclass

from oscar_kv.engines.sglang.support import SGLANG_VERSION
from oscar_kv.errors import OscarError
from oscar_kv.serving.refusals import VLLM_VERSION


@dataclass(frozen=True)
class Server:
    name: str  # of its package, and the value of --engine
    title: str
    version: str
    launcher: tuple[str, ...]  # what stands between `python -m` and the model
    reports_hits: str  # the flag that puts cached tokens into a reply's usage

    @property
    def is_installed(self) -> bool:
        found = importlib.util.find_spec(self.name)
        return bool(getattr(found, "origin", found))  # a bare folder of that name has none

    def require(self) -> None:
        if not self.is_installed:
            raise OscarError(
                f"{self.title} is not installed beside oscar-kv. Run `pip install {self.name}=={self.version}`."
            )


SGLANG = Server("sglang", "SGLang", SGLANG_VERSION, ("sglang.launch_server", "--model-path"), "--enable-cache-report")
VLLM = Server("vllm", "vLLM", VLLM_VERSION, ("vllm.entrypoints.cli.main", "serve"), "--enable-prompt-tokens-details")
SERVERS = {server.name: server for server in (SGLANG, VLLM)}


def choose(name: str | None) -> Server:
    """Without a name it is SGLang, unless only vLLM is installed."""
    if name is None:
        return next((server for server in SERVERS.values() if server.is_installed), SGLANG)
    if name.lower() not in SERVERS:
        raise OscarError(f"There is no server engine {name!r}. Use one of: {', '.join(SERVERS)}.")
    return SERVERS[name.lower()]


def flag_name(word: str) -> str:
    """vLLM also takes underscores, and fields of a JSON flag after a dot."""
    return word.partition("=")[0].partition(".")[0].replace("_", "-")
