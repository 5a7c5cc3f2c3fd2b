"""Replays in servers: those that it starts, one for each cache in turn, or those that are running."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from oscar_eval.replay.answers import Pass
from oscar_eval.replay.asking import run_pass
from oscar_eval.replay.requests import Logged
from oscar_eval.tasks.options import BF16, Options
from oscar_eval.tasks.runners.http import UrlRunner
from oscar_eval.tasks.runners.server import ServerRunner
from oscar_kv.engines.servers import VLLM, Server, flag_name
from oscar_kv.errors import OscarError
from oscar_kv.printing import say


class Started:
    def __init__(self, server: Server, options: Options, folder: Path) -> None:
        self._new_runner = functools.partial(ServerRunner, server, options, None, folder, say)
        self._new_runner()  # it refuses wrong flags and methods
        self._options, self._runners = options, dict[str, tuple[ServerRunner, str]]()
        self._takes_tools = server is not VLLM or "--tool-call-parser" in map(flag_name, options.server_flags)

    def admit(self, request: Logged) -> None:
        if "tools" in request.body and request.body.get("tool_choice") != "none" and not self._takes_tools:
            raise OscarError(
                f"{request.where} has tools, for which vLLM needs the parser that you serve with. "
                'Pass --vllm-args "--enable-auto-tool-choice --tool-call-parser NAME".'
            )

    def prepare(self, name: str, method: str, profile: Path, stored: dict[str, Any]) -> dict[str, Any]:
        self._runners[name] = (runner := self._new_runner()), method
        return runner.prepare(method, profile, stored)

    @contextlib.contextmanager
    def serving(self, name: str) -> Iterator[Callable[[Pass], None]]:
        runner, method = self._runners[name]
        with runner.serving(method, name) as client:
            yield functools.partial(run_pass, client, self._options.model, self._options.concurrency)


class Running:
    """`urls` are by the names that the user gives the servers' caches."""

    def __init__(self, options: Options, urls: dict[str, str]) -> None:
        each = {name: dataclasses.replace(options, base_url=url, methods=(name,)) for name, url in urls.items()}
        self._options, self._roots = options, {name: own.api_root for name, own in each.items()}
        if len(set(self._roots.values())) < len(urls):
            raise OscarError("Two names have the same --base-url, and a server has one cache. Give each its own.")
        self._runners = {name: UrlRunner(own, None) for name, own in each.items()}

    def admit(self, request: Logged) -> None:
        pass

    def prepare(self, name: str, method: str, profile: Path, stored: dict[str, Any]) -> dict[str, Any]:
        if name not in self._runners:
            raise OscarError(f"Answers of {name} are missing. Name its server with --base-url {name}=URL.")
        settings = self._runners[name].verify(name, stored, has_work=True)
        if name == BF16 and settings["server"]["window size"]:
            raise OscarError(f"The server at {self._roots[name]} runs oscar-kv's cache. Give bf16 one that does not.")
        return settings

    @contextlib.contextmanager
    def serving(self, name: str) -> Iterator[Callable[[Pass], None]]:
        yield functools.partial(run_pass, self._runners[name].client, self._options.model, self._options.concurrency)
