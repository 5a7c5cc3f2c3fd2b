"""A whole run: check everything that can be checked, then ask and grade one method after another."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from oscar_eval.tasks import configuration
from oscar_eval.tasks.folder import Key, OpenRun, Run
from oscar_eval.tasks.options import Options, require_package
from oscar_eval.tasks.progress import Progress
from oscar_eval.tasks.replies import final_answer, opens_thinking
from oscar_eval.tasks.runners import chat
from oscar_eval.tasks.runners.base import Failure, Reply, Request, Runner, Sampling
from oscar_eval.tasks.sandbox import Sandbox
from oscar_eval.tasks.selection import data_files, load_dataset, load_tasks
from oscar_eval.tasks.suites import TASKS, Task, Verdict
from oscar_eval.tasks.suites.base import DatasetTask
from oscar_kv.errors import OscarError

MAX_GRADERS = 8  # each may hold a sandbox's memory limit


def run_benchmarks(options: Options, progress: Progress, finish: Callable[[Run], None]) -> None:
    """Do what is missing of the run. Once work has begun, `finish` gets the run however the work ends."""
    if unknown := [name for name in options.tasks if name not in TASKS]:
        raise OscarError(f"There is no task {unknown[0]!r}. Use any of: {', '.join(TASKS)}.")
    sandbox = None if options.no_grade else _sandbox(options, progress)
    options, engine = configuration.with_methods(options), configuration.choose_engine(options)
    tokenizer, context = configuration.tokenizer_and_context(options)
    path = options.output or configuration.default_folder(options, engine)
    runner = configuration.make_runner(engine, options, tokenizer, path, progress.say)
    tasks = load_tasks(options, engine, tokenizer, context, progress.say)
    # Generated tasks are always graded: that needs only the tokenizer, which may not travel with the replies.
    graded = [task for task in tasks if not (options.no_grade and isinstance(task, DatasetTask))]
    _require_packages(graded)
    with OpenRun.locked(path) as run:
        settings, methods = configuration.stored_settings(options, engine, tokenizer, run.settings)
        run.plan(settings, {task.name: _planned(task, options, tokenizer) for task in tasks}, methods, options.seeds)
        progress.say(f"Running with {engine}. Replies are saved in {path}, and the same command resumes.")
        requests = [
            Request(task, problem, seed, _sampling(task, options))
            for task in tasks
            for seed in range(options.seeds)
            for problem in task.problems
        ]
        wanted = {m: {r for r in requests if not run.result(_key(r, m)).reply} for m in options.methods}
        for method in options.methods:
            run.describe(method, runner.verify(method, run.methods[method], bool(wanted[method])))
        for method in filter(wanted.get, options.methods):
            run.describe(method, runner.prepare(method, run.profile_path(method)))
        try:
            # After a change of grader these have no grades either, and a comparison needs both sides.
            for method in [method for method in run.methods if method not in options.methods]:
                _grade(run, method, graded, sandbox, progress)
            for method in options.methods:
                try:
                    _ask(run, method, runner, requests, wanted[method], progress)
                except OscarError:  # the replies so far still count; after an interrupt, though, stop at once
                    _grade(run, method, graded, sandbox, progress)
                    raise
                _grade(run, method, graded, sandbox, progress)
        finally:
            finish(run)


def grade_saved(options: Options, path: Path, progress: Progress, finish: Callable[[Run], None]) -> None:
    """Grade the replies to `options.tasks` that the run at `path` holds. It needs their data, and no model."""
    sandbox = _sandbox(options, progress)
    with OpenRun.locked(path) as run:
        tasks = [
            load_dataset(name, files, len(run.tasks[name]["problems"]), options)
            for name, files in data_files(options).items()
        ]
        _require_packages(tasks)
        for task in tasks:
            run.set_grader(task.name, _grading(task), task.fingerprint())
        try:
            for method in run.methods:
                _grade(run, method, tasks, sandbox, progress)
        finally:
            finish(run)


def _sandbox(options: Options, progress: Progress) -> Sandbox | None:
    if not any(TASKS[name].runs_code for name in options.tasks):
        return None
    sandbox = Sandbox.find(allow_unsandboxed=options.allow_unsandboxed)
    if not sandbox.bubblewrap:
        progress.say("There is no sandbox: model-written code runs with your files and your network.")
    return sandbox


def _require_packages(tasks: Sequence[Task]) -> None:
    for task in tasks:
        for package in task.packages():
            require_package(package, f"Grading {task.name}", ", or pass --no-grade and grade elsewhere")


def _ask(
    run: OpenRun, method: str, runner: Runner, requests: Sequence[Request], wanted: set[Request], progress: Progress
) -> None:
    def deliver(request: Request, result: Reply | Failure) -> None:
        run.record(key := _key(request, method), result)
        if isinstance(result, Failure):
            progress.say(f"{request.task.name} {request.problem}, seed {request.seed} failed: {result.reason}")
        elif not isinstance(request.task, DatasetTask):  # instant, so an interrupted run has its scores too
            run.record(key, _verdict(run, request.task, key, None))
        advance()

    if wanted:
        with progress.step(f"{method}: replies", len(requests), len(requests) - len(wanted)) as advance:
            runner.answer(method, requests, wanted, deliver)


def _verdict(run: Run, task: Task, key: Key, sandbox: Sandbox | None) -> Verdict:
    reply, starts_thinking = run.results[key].reply, run.tasks[task.name]["settings"]["starts_thinking"]
    assert reply is not None
    answer = final_answer(reply.text, cut_off=reply.cut_off, starts_thinking=starts_thinking)
    return task.grade(key.problem, key.seed, answer, sandbox) if answer.strip() else Verdict(0, "no answer")


def _grade(run: OpenRun, method: str, tasks: Sequence[Task], sandbox: Sandbox | None, progress: Progress) -> None:
    for task in (task for task in tasks if (task.name, method) in run.seeds):
        keys = [key for key in run.keys(task.name, method) if run.result(key).reply and not run.result(key).verdict]
        if not keys:
            continue
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_GRADERS))
        with progress.step(f"{method}: grading {task.name}", len(keys)) as advance, contextlib.ExitStack() as stack:
            stack.callback(pool.shutdown, cancel_futures=True)
            if task.runs_code:
                futures = {pool.submit(_verdict, run, task, key, sandbox): key for key in keys}
                verdicts = ((futures[future], future.result()) for future in as_completed(futures))
            else:
                verdicts = ((key, _verdict(run, task, key, sandbox)) for key in keys)
            for key, verdict in verdicts:
                run.record(key, verdict)
                advance()


def _key(request: Request, method: str) -> Key:
    return Key(request.task.name, method, request.problem, request.seed)


def _sampling(task: Task, options: Options) -> Sampling:
    temperature = task.temperature if options.temperature is None else options.temperature
    max_tokens = dict(options.task_max_tokens).get(task.name) or options.max_tokens or task.max_tokens
    return Sampling(temperature, options.top_p, options.top_k, max_tokens)


def _grading(task: Task) -> dict[str, Any]:
    return {"grader": task.grader, "grading": task.settings()}


def _planned(task: Task, options: Options, tokenizer: Any) -> dict[str, Any]:
    settings = dataclasses.asdict(_sampling(task, options)) | {
        "problem_count": len(task.problems),
        "data_digest": task.fingerprint(),
        "starts_thinking": None if tokenizer is None else opens_thinking(chat.render(tokenizer, task, ".")),
        "thinking_switch": tokenizer is not None and "thinking" in chat.template_switches(tokenizer),
    }
    return {"settings": settings, "source": task.source, **_grading(task), "problems": list(task.problems)}
