"""What the user asks of a replay. Importing this loads nothing heavy."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from oscar_eval.replay.answers import NOISE
from oscar_eval.tasks.configuration import with_methods
from oscar_eval.tasks.options import BF16, LABEL, Options
from oscar_kv.errors import OscarError
from oscar_kv.files import user_path

MAX_TOKENS = 1024
YARDSTICK = "fp8"


@dataclass(frozen=True)
class Plan:
    options: Options  # its one file of data is the log
    urls: dict[str, str]  # of running servers, by the names of their caches
    yardstick: str
    judged: tuple[str, ...]
    search: bool
    skip_bad_lines: bool
    with_text: bool

    @property
    def log(self) -> Path:
        return user_path(self.options.data[0])

    @property
    def max_tokens(self) -> int:
        return self.options.max_tokens or MAX_TOKENS

    @property
    def caches(self) -> tuple[str, ...]:
        """Those that are served, in order. The noise is BF16's too."""
        return tuple(name for name in (BF16, self.yardstick, *self.judged) if name != NOISE)


def make_plan(
    options: Options, servers: list[str], yardstick: str | None, search: bool, skip_bad_lines: bool, with_text: bool
) -> Plan:
    """`servers` are NAME=URL. As the yardstick, bf16 stands for its own noise."""
    urls = {name.lower(): url for name, _, url in (server.partition("=") for server in servers)}
    if len(urls) < len(servers) or not all(LABEL.fullmatch(name) and name != NOISE and urls[name] for name in urls):
        raise OscarError("Give each --base-url a short name of its own, as in --base-url bf16=http://HOST:PORT/v1.")
    yardstick = (yardstick or YARDSTICK).lower()
    if urls:
        unused = ("engine", "profile", "sglang_args", "vllm_args", "dtype", "device", "bits", "window_bits")
        options.refuse_unless(False, "runs without --base-url", *unused)
        if options.methods or search:
            raise OscarError("A running server has one cache. With --base-url, leave out --method and --search.")
        if not LABEL.fullmatch(yardstick):
            raise OscarError("--no-worse-than names a server. Give the name before a --base-url's equals sign.")
    else:
        options = with_methods(options)
    judged = tuple(name for name in urls or options.methods if name not in (BF16, yardstick))
    if not judged:
        flag = "--base-url NAME=URL" if urls else "--method"
        raise OscarError(f"No cache is left to compare with {yardstick}. Add a {flag}, or change --no-worse-than.")
    if search and len(judged) > 1:
        raise OscarError("--search starts from one cache. Give one --method.")
    if not urls:
        options = dataclasses.replace(options, methods=tuple(dict.fromkeys((BF16, yardstick, *judged))))
    return Plan(options, urls, NOISE if yardstick == BF16 else yardstick, judged, search, skip_bad_lines, with_text)
