"""A whole run: check everything that can be checked, then ask and grade one method after another."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from oscar_eval.tasks import configuration
from oscar_eval.tasks.folder import Key, OpenRun, Run
from oscar_eval.tasks.options import Options
from oscar_eval.tasks.progress import progress
from oscar_eval.tasks.replies import final_answer, opens_thinking
from oscar_eval.tasks.runners import chat
from oscar_eval.tasks.runners.base import Failure, Reply, Request, Runner, Sampling
from oscar_eval.tasks.sandbox import Sandbox
from oscar_eval.tasks.selection import data_files, load_dataset, load_tasks
from oscar_eval.tasks.suites import TASKS
from oscar_eval.tasks.suites.base import DatasetTask, Task, Verdict
from oscar_kv.errors import OscarError
from oscar_kv.printing import say

GRADERS = min(os.cpu_count() or 1, 8)  # each may hold a sandbox's memory limit


def run_benchmarks(options: Options, finish: Callable[[Run], None]) -> None:
    """Do what is missing of the run. Once work has begun, `finish` gets the run however the work ends."""
    if unknown := [name for name in options.tasks if name not in TASKS]:
        raise OscarError(f"There is no task {unknown[0]!r}. Use any of: {', '.join(TASKS)}.")
    sandbox = None if options.no_grade else _sandbox(options)
    options, engine = configuration.with_methods(options), configuration.choose_engine(options)
    tokenizer, context = configuration.tokenizer_and_context(options)
    path = options.output or configuration.default_folder(options, engine)
    runner = configuration.make_runner(engine, options, tokenizer, path)
    tasks = load_tasks(options, engine, tokenizer, context)
    # Generated tasks are always graded: that needs only the tokenizer, which may not travel with the replies.
    graded = [task for task in tasks if not (options.no_grade and isinstance(task, DatasetTask))]
    for task in graded:
        task.require_packages()
    with OpenRun.locked(path) as run:
        settings, methods = configuration.stored_settings(options, engine, tokenizer, run)
        plans = {t.name: _planned(t, options, tokenizer, _starts_thinking(t, tokenizer, run, runner)) for t in tasks}
        run.plan(settings, plans, methods, options.seeds)
        say(f"Running with {engine}. Replies are saved in {path}, and the same command resumes.")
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
            run.describe(method, runner.prepare(method, run.profile_path(method), run.methods[method]))
        try:
            # After a change of grader these have no grades either, and a comparison needs both sides.
            _grade(run, [method for method in run.methods if method not in options.methods], graded, sandbox)
            for method in options.methods:
                try:
                    _ask(run, method, runner, requests, wanted[method])
                except OscarError:  # the replies so far still count; after an interrupt, though, stop at once
                    _grade(run, [method], graded, sandbox)
                    raise
                _grade(run, [method], graded, sandbox)
        finally:
            finish(run)


def grade_saved(options: Options, path: Path, finish: Callable[[Run], None]) -> None:
    """Grade the replies to `options.tasks` that the run at `path` holds. It needs their data, and no model."""
    sandbox = _sandbox(options)
    with OpenRun.locked(path) as run:
        tasks = [
            load_dataset(name, files, len(run.tasks[name]["problems"]), options)
            for name, files in data_files(options).items()
        ]
        for task in tasks:
            task.require_packages()
            run.set_grader(task.name, _grading(task), task.fingerprint())
        try:
            _grade(run, list(run.methods), tasks, sandbox)
        finally:
            finish(run)


def _sandbox(options: Options) -> Sandbox | None:
    if not any(TASKS[name].runs_code for name in options.tasks):
        return None
    sandbox = Sandbox.find(allow_unsandboxed=options.allow_unsandboxed)
    if not sandbox.bubblewrap:
        say("There is no sandbox: model-written code runs with your files and your network.")
    return sandbox


def _ask(run: OpenRun, method: str, runner: Runner, requests: Sequence[Request], wanted: set[Request]) -> None:
    def deliver(request: Request, result: Reply | Failure) -> None:
        run.record(key := _key(request, method), result)
        if isinstance(result, Failure):
            say(f"{request.task.name} {request.problem}, seed {request.seed} failed: {result.reason}")
        elif not isinstance(request.task, DatasetTask):  # instant, so an interrupted run has its scores too
            run.record(key, _verdict(run, request.task, None, key))
        advance()

    if wanted:
        with progress(f"{method}: replies", len(requests), len(requests) - len(wanted)) as advance:
            runner.answer(method, requests, wanted, deliver)


def _verdict(run: Run, task: Task, sandbox: Sandbox | None, key: Key) -> Verdict:
    reply, starts_thinking = run.results[key].reply, run.tasks[task.name]["settings"]["starts_thinking"]
    assert reply is not None
    answer = final_answer(reply.text, cut_off=reply.cut_off, starts_thinking=starts_thinking)
    return task.grade(key.problem, key.seed, answer, sandbox) if answer.strip() else Verdict(0, "no answer")


def _grade(run: OpenRun, methods: Sequence[str], tasks: Sequence[Task], sandbox: Sandbox | None) -> None:
    """Grade the replies that have no verdict. Only programs run in threads: math-verify needs the main one."""
    for method, task in itertools.product(methods, tasks):
        keys = [key for key, result in run.planned(task.name, method).items() if result.reply and not result.verdict]
        if not keys:
            continue
        with progress(f"{method}: grading {task.name}", len(keys)) as advance, ThreadPoolExecutor(GRADERS) as pool:
            mapped: Any = pool.map if task.runs_code else map
            for key, verdict in zip(keys, mapped(functools.partial(_verdict, run, task, sandbox), keys), strict=True):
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


def _starts_thinking(task: Task, tokenizer: Any, run: Run, runner: Runner) -> bool | None:
    """Without the chat template, the server shows it once, and all of the run's replies are graded alike."""
    if tokenizer is not None:
        return opens_thinking(chat.render(tokenizer, task, "."))
    if any(key.task == task.name and result.reply for key, result in run.results.items()):
        return run.tasks[task.name]["settings"]["starts_thinking"]
    return runner.opens_thinking(task)


def _planned(task: Task, options: Options, tokenizer: Any, starts_thinking: bool | None) -> dict[str, Any]:
    settings = dataclasses.asdict(_sampling(task, options)) | {
        "problem_count": len(task.problems),
        "data_digest": task.fingerprint(),
        "starts_thinking": starts_thinking,
        "thinking_switch": tokenizer is not None and "thinking" in chat.template_switches(tokenizer),
    }
    return {"settings": settings, "source": task.source, **_grading(task), "problems": list(task.problems)}
