"""What the user asks of a run. Importing this loads nothing heavy."""

import itertools
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from oscar_eval.tasks.matching import RULES
from oscar_kv import defaults
from oscar_kv.errors import OscarError
from oscar_kv.methods import ALL, CALIBRATED, require_budget

BF16 = "bf16"
SERVER_DTYPES = {"fp8": "fp8_e4m3"}  # by method: the caches that vLLM and SGLang have themselves
ENGINES = ("auto", "sglang", "vllm", "transformers")
MAX_SEEDS = 1000
MAX_CONCURRENCY = 1024
LABEL = re.compile(r"[a-z0-9][a-z0-9_.+-]{0,39}")  # a method's name is also part of file names


@dataclass(frozen=True)
class Options:
    """None stands for the default of the task or the engine."""

    tasks: tuple[str, ...]
    model: str
    methods: tuple[str, ...] = ()
    profile: str | None = None
    bits: float | None = None
    seeds: int = 1
    data: tuple[str, ...] = ()
    limit: int | None = None
    output: Path | None = None
    max_tokens: int | None = None
    task_max_tokens: tuple[tuple[str, int], ...] = ()  # these come before `max_tokens`
    temperature: float | None = None
    top_p: float = 0.95
    top_k: int = 40
    sink: int = defaults.SINK
    recent: int = defaults.RECENT
    window_bits: int | None = None
    engine: str = "auto"
    base_url: str | None = None
    tokenizer: str | None = None
    sglang_args: str = ""
    vllm_args: str = ""
    dtype: str | None = None
    device: str | None = None
    concurrency: int | None = None
    retries: int = 6
    timeout: float = 7200
    allow_unsandboxed: bool = False
    no_grade: bool = False
    lengths: str | None = None
    depths: str | None = None
    needles: str | None = None
    kinds: str | None = None
    lcb_version: str | None = None
    lcb_dates: str | None = None
    match: str | None = None

    def __post_init__(self) -> None:
        ranges = {
            "seeds": (1, MAX_SEEDS),
            "limit": (1, 10**9),
            "max_tokens": (1, 2**20),
            "temperature": (0, 10),
            "top_p": (0.001, 1),
            "top_k": (0, 10**6),
            "concurrency": (1, MAX_CONCURRENCY),
            "retries": (0, 100),
            "timeout": (0.1, 10**6),
        }
        given = [(name, getattr(self, name)) for name in ranges] + [("max_tokens", n) for _, n in self.task_max_tokens]
        for name, value in given:
            low, high = ranges[name]
            if value is not None and not low <= value <= high:  # NaN too
                raise OscarError(f"{flag(name)} {value} is out of range. Use a value from {low} to {high:,}.")
        if absent := [task for task, _ in self.task_max_tokens if task not in self.tasks]:
            raise OscarError(f"--max-tokens names {absent[0]}, a task that is not asked for. Add it, or leave it out.")
        if self.window_bits not in (None, 8, 16):
            raise OscarError(f"--window-bits {self.window_bits} is no width of the windows. Use 8 or 16.")
        if self.engine not in ENGINES:
            raise OscarError(f"There is no engine {self.engine!r}. Use one of: {', '.join(ENGINES)}, or --base-url.")
        if self.match not in (None, *RULES):
            raise OscarError(f"There is no --match {self.match!r}. Use one of: {', '.join(RULES)}.")
        known = (BF16, *ALL)
        if self.base_url is None:
            if unknown := [method for method in self.methods if method not in known]:
                raise OscarError(f"There is no method {unknown[0]!r}. Use any of: {', '.join(known)}.")
            if self.profile and self.methods and not set(self.methods) & set(CALIBRATED):
                raise OscarError(
                    f"--profile serves only {' and '.join(CALIBRATED)}. Add one as a --method, or drop it."
                )
            for method in [name for name in self.methods if name in CALIBRATED] or self.methods or [defaults.METHOD]:
                require_budget(self.bits, method, has_profile=bool(self.profile))
        elif len(self.methods) > 1 or not all(map(LABEL.fullmatch, self.methods)):
            raise OscarError(
                "A server has one cache, and with --base-url, --method only names it. Give one short name; "
                "to compare servers, run the command for each with the same --output."
            )
        self.refuse_unless("niah" in self.tasks, "the task niah", "depths", "needles")
        self.refuse_unless("lookups" in self.tasks, "the task lookups", "kinds")
        self.refuse_unless(self.has_lengths, "the tasks niah and lookups", "lengths")
        self.refuse_unless("livecodebench" in self.tasks, "the task livecodebench", "lcb_version", "lcb_dates")
        self.refuse_unless("prompts" in self.tasks, "the task prompts", "match")
        self.refuse_unless(self.base_url is not None, "--base-url", "tokenizer")
        self.refuse_unless(self.base_url is None, "runs without --base-url", "engine", "profile", "bits", "window_bits")

    def refuse_unless(self, condition: bool, purpose: str, *names: str) -> None:
        """An option that would have no effect is an error, so that nobody reports a setting that was not used."""
        for name in () if condition else names:
            if getattr(self, name) != getattr(Options, name):
                raise OscarError(f"{flag(name)} is only for {purpose}. Leave it out.")

    def window_settings(self, method: str, stored: dict[str, Any]) -> dict[str, int]:
        """The windows' bits: as asked, or else as `stored` with the method's replies, or else as in a server."""
        if method == BF16 or not ALL[method].windows:
            return {}
        return {"window_bits": self.window_bits or stored.get("window_bits") or ALL[method].window_bits}

    @property
    def has_lengths(self) -> bool:
        """Whether a task builds its prompts to a number of tokens, for which it needs the tokenizer."""
        return "niah" in self.tasks or "lookups" in self.tasks

    @property
    def server_flags(self) -> list[str]:
        try:
            return shlex.split(self.sglang_args or self.vllm_args)
        except ValueError as error:
            name = "sglang_args" if self.sglang_args else "vllm_args"
            raise OscarError(f"Cannot split {flag(name)}: {error}. Quote it as in a shell.") from error

    @property
    def revision(self) -> str | None:
        """The one that the server's flags choose, for which its profile must be made."""
        words = [part for word in self.server_flags for part in word.split("=", 1)]
        return dict(itertools.pairwise(words)).get("--revision")

    @property
    def api_root(self) -> str:
        """`base_url` up to its /v1, however much of the path was pasted."""
        try:
            url = urlsplit(self.base_url or "")
            usable = url.scheme in ("http", "https") and url.hostname and url.port != 0
        except ValueError:
            usable = False
        if not usable or url.username is not None or url.query:
            raise OscarError(
                "Cannot use this --base-url. Write it like http://HOST:PORT/v1, with a key in OPENAI_API_KEY."
            )
        return f"{url.scheme}://{url.netloc}{url.path.rstrip('/').removesuffix('/chat/completions') or '/v1'}"


def plain_name(name: str) -> str:
    """Names match as the paper writes them too: MATH-500, HumanEval."""
    return re.sub(r"[-_ ]", "", name).lower()


def token_limits(entries: list[str]) -> dict[str, Any]:
    """The options `max_tokens` and `task_max_tokens`, from each N or TASK=N of --max-tokens."""
    limits = {}
    for entry in entries:
        task, _, count = entry.rpartition("=")
        try:
            limits[plain_name(task)] = int(count)
        except ValueError:
            raise OscarError(f"Cannot read --max-tokens {entry}. Write it like 8192, or math500=8192.") from None
    return {"max_tokens": limits.pop("", None), "task_max_tokens": tuple(sorted(limits.items()))}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
