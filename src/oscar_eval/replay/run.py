"""A whole replay: check what can be checked, answer with one cache after another, and compare."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from oscar_eval import folders
from oscar_eval.arguments import require_packages
from oscar_eval.replay import search
from oscar_eval.replay.answers import NOISE, Answer, Engine, Pass
from oscar_eval.replay.folder import Folder
from oscar_eval.replay.log import Log, by_conversation, read_log
from oscar_eval.replay.plan import Plan
from oscar_eval.replay.requests import Logged
from oscar_eval.replay.summary import compare, summarize
from oscar_eval.replay.verdict import PASSED, TO_PASS, WORSE, counted
from oscar_eval.tasks import configuration
from oscar_eval.tasks.options import BF16
from oscar_eval.tasks.progress import progress
from oscar_eval.tasks.runners.base import Failure, Refusal
from oscar_eval.tasks.suites.base import digest
from oscar_kv import defaults
from oscar_kv.engines.servers import SERVERS
from oscar_kv.errors import OscarError
from oscar_kv.methods import CALIBRATED
from oscar_kv.printing import say


def replay(plan: Plan, finish: Callable[[dict[str, Any], Path], None]) -> None:
    """Do what is missing. Once work has begun, `finish` gets the summary and the folder, however the work ends."""
    options = plan.options
    kind = "base-url" if plan.urls else configuration.choose_engine(options)
    tokenizer, context = (None, None) if plan.urls else configuration.tokenizer_and_context(options)
    whole = dataclasses.replace(options, limit=None)  # a higher limit extends a run
    path = options.output or Path("oscar-replay", configuration.default_folder(whole, kind).name)
    engine = _engine(kind, plan, tokenizer, context, path)
    log = read_log(plan.log, plan.max_tokens, options.limit, plan.skip_bad_lines, engine.admit)
    with folders.locked(path):
        folder = Folder(path)
        folder.describe(configuration.shared_settings(options, kind, tokenizer, folder.settings))
        say(f"Replaying {counted(len(log.requests), 'request')} with {kind}. The same command resumes from {path}.")
        run, trials = _Run(plan, engine, folder, log), dict[str, list[dict[str, Any]]]()
        for cache in plan.caches:
            run.prepare(cache)
        try:
            for cache in plan.caches:
                run.answer(cache, log.requests)
            if plan.search and run.compare(cache := plan.judged[0], log.requests)["outcome"] == WORSE:
                run.search(trials.setdefault(cache, []))
        finally:
            if folder.has_answers(BF16):
                comparisons = [run.compare(cache, log.requests) for cache in plan.judged]
                finish(summarize(folder, log, run.failures, comparisons, plan.with_text) | {"search": trials}, path)


def _engine(kind: str, plan: Plan, tokenizer: Any, context: int | None, path: Path) -> Engine:
    if kind == "transformers":
        from oscar_eval.replay.local import InProcess

        return InProcess(plan.options, tokenizer, context)
    require_packages("Asking a server", "openai")
    from oscar_eval.replay.servers import Running, Started

    return Running(plan.options, plan.urls) if plan.urls else Started(SERVERS[kind], plan.options, path)


class _Run:
    def __init__(self, plan: Plan, engine: Engine, folder: Folder, log: Log) -> None:
        self._plan, self._engine, self._folder, self._log = plan, engine, folder, log
        self.failures: dict[str, str] = {}

    def prepare(self, cache: str) -> None:
        """A cache that has all its answers needs no model, but its profile or server must still be the same."""
        folder, profile = self._folder, self._folder.profile_path(cache)
        if not folder.has_answers(cache):
            profile.unlink(missing_ok=True)
        elif cache in CALIBRATED and not self._plan.urls:
            from oscar_eval.tasks.runners.profiles import verify_profile

            verify_profile(self._plan.options, cache, profile)
        if not self._plan.urls:
            folder.describe(self._plan.options.window_settings(cache, folder.caches.get(cache, {})), cache)
        names = (BF16, NOISE) if cache == BF16 else (cache,)
        if cache in self._plan.urls or not all(folder.has(name, r) for name in names for r in self._log.requests):
            folder.describe(self._engine.prepare(cache, cache, profile, folder.caches.get(cache, {})), cache)

    def answer(self, cache: str, requests: list[Logged]) -> None:
        """BF16's server also gives the noise."""
        names = (BF16, NOISE) if cache == BF16 else (cache,)
        if any(self._missing(name, requests) for name in names):
            with self._engine.serving(cache) as run_pass:
                for name in names:
                    self._pass(run_pass, name, requests)

    def compare(self, cache: str, requests: list[Logged]) -> dict[str, Any]:
        requests = [request for request in requests if request.where not in self._log.skipped]
        found = compare(self._folder, requests, cache, self._plan.yardstick, self._plan.with_text)
        profile = self._folder.profile_path(cache)
        return found | {"profile": str(profile) if profile.exists() else None}

    def search(self, trials: list[dict[str, Any]]) -> None:
        """Add a trial for each width, up to the first that passes."""
        folder, (held, rest) = self._folder, search.split(self._log.requests)
        if (left := len(by_conversation(rest))) < TO_PASS:  # before five calibrations, none of which could pass
            say(f"No search: it leaves {counted(left, 'conversation')} to judge by, and a pass takes {TO_PASS}.")
            return
        for bits in search.BITS:
            cache = f"{defaults.METHOD}-{bits:g}-bits"
            windows = self._plan.options.window_settings(defaults.METHOD, folder.caches.get(cache, {}))
            folder.describe({"calibration": digest([request.key for request in held]), **windows}, cache)
            if not folder.has_answers(cache):
                say(f"Calibrating {cache} on {counted(len(held), 'conversation')} of the log.")
                search.calibrate(self._plan.options, held, bits, folder.profile_path(cache))
            folder.describe(self._engine.prepare(cache, defaults.METHOD, folder.profile_path(cache), windows), cache)
            self.answer(cache, rest)
            trials.append(self.compare(cache, rest) | {"bits": folder.caches[cache]["bits"], "worst": []})
            say(trials[-1]["verdict"])
            if trials[-1]["outcome"] == PASSED or trials[-1]["missing"]:
                break

    def _missing(self, name: str, requests: list[Logged]) -> list[Logged]:
        has = self._folder.has
        return [request for request in requests if not has(name, request) and (name == BF16 or has(BF16, request))]

    def _pass(self, run_pass: Callable[[Pass], None], name: str, requests: list[Logged]) -> None:
        reference = None if name == BF16 else functools.partial(self._folder.read, BF16)

        def deliver(request: Logged, result: Answer | Failure) -> None:
            if isinstance(result, Failure):
                is_skipped = isinstance(result, Refusal) and name == BF16 and self._plan.skip_bad_lines
                cause = f"{request.where}, with {name}: {result.reason}"
                (self._log.skipped if is_skipped else self.failures)[request.where] = cause
                say(f"{'Skipped' if is_skipped else 'Failed'}: {cause}")
            elif reference and result.prompt_digest != reference(request).prompt_digest:
                raise OscarError(
                    f"{name} reads {request.where} as other tokens than {BF16} did. Its chat template differs, or "
                    "writes today's date. Serve both alike, and use a new --output."
                )
            else:
                self._folder.write(name, request, result)
            advance()

        if missing := self._missing(name, requests):
            with progress(f"{name}: answers", len(requests), len(requests) - len(missing)) as advance:
                run_pass(Pass(missing, reference, deliver, name == NOISE))
