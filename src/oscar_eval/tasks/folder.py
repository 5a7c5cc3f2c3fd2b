"""A run's folder. `run.json` has its settings and its plan; `results.jsonl` grows by one line for each event."""

import contextlib
import dataclasses
import itertools
import json
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from oscar_eval import folders
from oscar_eval.tasks.runners.base import Failure, Reply
from oscar_eval.tasks.suites.base import Verdict
from oscar_kv.errors import OscarError
from oscar_kv.files import write_atomically
from oscar_kv.methods import traits

FORMAT_VERSION = 3  # 2 adds the times of replies and the settings that `_upgrade` fills in, and 3 the windows' bits
_FORMAT = "oscar-kv eval"
_EVENTS: dict[str, Any] = {"reply": Reply, "failure": Failure, "verdict": Verdict}


def open_private(path: str, flags: int) -> int:
    """An opener for `open`: only its owner can read a new file. Replies and logs quote users' prompts."""
    return os.open(path, flags, 0o600)


class Key(NamedTuple):
    task: str
    method: str
    problem: str
    seed: int


@dataclass
class Result:
    reply: Reply | None = None
    verdict: Verdict | None = None
    failure: Failure | None = None
    empty: bool = False  # kept apart, because a reply's text is dropped from memory once it is graded


class Run:
    """What a folder holds. `settings` apply to all of it; each task and each method adds its own."""

    def __init__(self, path: Path) -> None:
        self.path, self.version = path, FORMAT_VERSION
        self.settings: dict[str, Any] = {}
        self.tasks: dict[str, dict[str, Any]] = {}  # "settings", "source", "problems", and maybe "grader" and "grading"
        self.methods: dict[str, dict[str, Any]] = {}
        self.seeds: dict[tuple[str, str], int] = {}  # by task and method: the plan
        self.results: dict[Key, Result] = {}

    @classmethod
    def read(cls, path: Path) -> "Run":
        run = cls(path)
        run._load()
        return run

    def planned(self, task: str, method: str) -> dict[Key, Result]:
        """What there is so far of each planned request, by seed and then by problem."""
        grid = itertools.product(range(self.seeds.get((task, method), 0)), self.tasks.get(task, {}).get("problems", ()))
        return {(key := Key(task, method, problem, seed)): self.result(key) for seed, problem in grid}

    def result(self, key: Key) -> Result:
        return self.results.get(key) or Result()

    def grader(self, task: str) -> int | str:
        return self.tasks.get(task, {}).get("grader", 1)

    def profile_path(self, method: str) -> Path:
        return folders.profile_path(self.path, method)

    def _load(self) -> None:
        self.results = {}
        with folders.manifest(self.path, _FORMAT, FORMAT_VERSION) as stored:
            self.settings, self.tasks, self.methods = (dict(stored[part]) for part in ("settings", "tasks", "methods"))
            if (version := stored["version"]) == 1:
                self._upgrade()
            for name, method in self.methods.items() if version < 3 else ():  # a running server's bits are not known
                if self.settings["engine"] != "base-url" and name != "bf16" and traits(name).windows:
                    method["window_bits"] = 16
            self.version = version
            self.seeds = {(cell["task"], cell["method"]): int(cell["seeds"]) for cell in stored["plan"]}
            if not all(self.tasks[task]["problems"] and method in self.methods for task, method in self.seeds):
                raise ValueError(self.seeds)
            with contextlib.suppress(FileNotFoundError), (self.path / "results.jsonl").open("rb") as lines:
                for line in lines:
                    # A kill can cut a line short. What it held is then missing, and is made again.
                    with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
                        event = json.loads(line)
                        key = Key(*(event.pop(name) for name in Key._fields))
                        # Old and new grades never meet: a verdict of another grader is as good as none.
                        if event["event"] != "verdict" or event.pop("grader", 1) == self.grader(key.task):
                            self._apply(key, _EVENTS[event.pop("event")](**event))

    def _upgrade(self) -> None:
        """State what format 1 took for granted, so that a resume never mixes its replies with different ones."""
        for task in self.tasks.values():
            task["settings"]["thinking_switch"] = False
        for name, method in self.methods.items():
            if not traits(name).windows and self.settings["engine"] == "transformers":
                method["exact_windows"] = True

    def _apply(self, key: Key, event: Reply | Failure | Verdict) -> None:
        if isinstance(event, Reply):
            self.results[key] = Result(event, empty=not event.text.strip())
        elif isinstance(event, Failure):
            self.results[key] = Result(failure=event)
        elif (result := self.result(key)).reply and 0 <= event.score <= 1:
            result.reply, result.verdict = dataclasses.replace(result.reply, text=""), event


class OpenRun(Run):
    """A run that this process alone may add to."""

    _synced_at = 0.0

    @classmethod
    @contextlib.contextmanager
    def locked(cls, path: Path) -> Iterator["OpenRun"]:
        with folders.locked(path):
            run = cls(path)
            if (path / "run.json").exists():
                run._load()
            if run.version == 1:  # its files were readable by everyone
                for file in path.iterdir():
                    with contextlib.suppress(OSError):
                        file.chmod(file.stat().st_mode & 0o700)
            yield run

    def plan(
        self,
        settings: dict[str, Any],
        tasks: Mapping[str, dict[str, Any]],
        methods: Mapping[str, dict[str, Any]],
        seeds: int,
    ) -> None:
        """Add these tasks and methods, unless replies to other settings are here. What never got a reply is dropped."""
        answered = {(key.task, key.method) for key, result in self.results.items() if result.reply}
        self.seeds = {cell: count for cell, count in self.seeds.items() if cell in answered}
        self.tasks = {name: task for name, task in self.tasks.items() if any(name == cell[0] for cell in self.seeds)}
        unused = set(self.methods) - {method for _, method in self.seeds}
        self.methods = {name: method for name, method in self.methods.items() if name not in unused}
        self.settings = folders.merged("The run", self.path, self.settings if self.seeds else {}, settings)
        regraded = any(name in self.tasks and self.grader(name) != task["grader"] for name, task in tasks.items())
        for name, task in tasks.items():
            folders.merged(f"The task {name}", self.path, self.tasks.get(name, task)["settings"], task["settings"])
            self.tasks[name] = task
        for name, method in methods.items():
            self.methods[name] = folders.merged(f"The method {name}", self.path, self.methods.get(name, {}), method)
            self.seeds |= {(task, name): max(seeds, self.seeds.get((task, name), 0)) for task in tasks}
        for name in unused & set(methods):
            self.profile_path(name).unlink(missing_ok=True)
        self._save()
        if regraded:
            self._load()  # the texts of graded replies are only on disk

    def set_grader(self, name: str, grading: dict[str, Any], data_digest: str) -> None:
        """Prepare to grade a task's replies, unless they answer other problems. The plan stays as it is."""
        if data_digest != self.tasks[name]["settings"]["data_digest"]:
            raise OscarError(
                f"These are not the problems of {name} that {self.path} asked. "
                f"Pass the data of that run ({self.tasks[name]['source']})."
            )
        self.tasks[name] |= grading
        self._save()
        self._load()

    def describe(self, method: str, settings: dict[str, Any]) -> None:
        """Add settings of a method that are known only once its model and profile are loaded."""
        self.methods[method] = folders.merged(f"The method {method}", self.path, self.methods[method], settings)
        self._save()

    def record(self, key: Key, event: Reply | Failure | Verdict) -> None:
        kind = next(name for name, kind in _EVENTS.items() if isinstance(event, kind))
        grader = {"grader": self.grader(key.task)} if kind == "verdict" else {}
        line = json.dumps({"event": kind, **key._asdict(), **dataclasses.asdict(event), **grader}).encode() + b"\n"
        try:
            with open(self.path / "results.jsonl", "a+b", opener=open_private) as file:
                if (size := file.tell()) and os.pread(file.fileno(), 1, size - 1) != b"\n":
                    line = b"\n" + line
                file.write(line)
                # Only replies are costly to make again. A sync for each would delay, and so mistime, the others.
                if kind == "reply" and time.monotonic() - self._synced_at > 1:
                    file.flush()
                    os.fsync(file.fileno())
                    self._synced_at = time.monotonic()
        except OSError as error:
            raise OscarError(f"Cannot write to {self.path}: {error.strerror}. Make room there.") from error
        self._apply(key, event)

    def _save(self) -> None:
        plan = [{"task": task, "method": method, "seeds": seeds} for (task, method), seeds in self.seeds.items()]
        parts = {"settings": self.settings, "methods": self.methods, "plan": plan, "tasks": self.tasks}
        manifest = {"format": _FORMAT, "version": FORMAT_VERSION, **parts}
        write_atomically(self.path / "run.json", json.dumps(manifest, indent=1) + "\n")
