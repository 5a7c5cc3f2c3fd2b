"""From a command's options to its tasks, with their data."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from oscar_eval.arguments import parse_numbers
from oscar_eval.tasks.options import Options, plain_name
from oscar_eval.tasks.runners.chat import layout, render
from oscar_eval.tasks.suites import TASKS, LiveCodeBench, Lookups, Niah, Prompts, lookups, niah
from oscar_eval.tasks.suites.base import Task
from oscar_kv.errors import OscarError
from oscar_kv.files import user_path
from oscar_kv.printing import say
from oscar_kv.texts.documents import read_texts


def load_tasks(options: Options, engine: str, tokenizer: Any, context: int | None) -> list[Task]:
    """`context` is the model's, if it is known to be the limit."""
    tasks: list[Task] = []
    for name, files in data_files(options).items():
        if name == Niah.name:
            tasks.append(_niah(options, files, tokenizer, context))
        elif name == Lookups.name:
            tasks.append(_lookups(options, files, tokenizer, context))
        else:
            tasks.append(load_dataset(name, files, options.limit, options, tokenizer))
            if engine == "transformers" and isinstance(task := tasks[-1], Prompts) and task.server_fields:
                raise OscarError(
                    f"{task.source} has {task.server_fields[0]!r}, which only a server applies. "
                    "Use --engine vllm or sglang, or --base-url."
                )
    return tasks


def load_dataset(name: str, files: list[Path], limit: int | None, options: Options, tokenizer: Any = None) -> Task:
    if name == LiveCodeBench.name:
        options.refuse_unless(not files, "data from Hugging Face", "lcb_version")
        return LiveCodeBench(files, limit, options.lcb_version or "v6", options.lcb_dates)
    if name == Prompts.name:
        return _prompts(files, limit, options.match, tokenizer)
    return TASKS[name](files, limit)  # type: ignore[call-arg]


def data_files(options: Options) -> dict[str, list[Path]]:
    files: dict[str, list[Path]] = {name: [] for name in options.tasks}
    for entry in options.data:
        name, equals, path = entry.partition("=")
        if not equals or (name := plain_name(name)) not in TASKS:
            if len(files) > 1:
                raise OscarError(f"--data {entry} does not say which task it is for. Write --data TASK=FILE.")
            name, path = options.tasks[0], entry
        if name not in files:
            raise OscarError(f"--data {entry} is for a task that is not asked for. Add {name}, or leave it out.")
        files[name].append(user_path(path))
    return files


def _prompts(files: list[Path], limit: int | None, rule: str | None, tokenizer: Any) -> Prompts:
    if not files:
        raise OscarError("The task prompts needs a file of prompts with their expected answers. Add --data FILE.")
    task = Prompts(files, limit, rule)
    for problem in task.problems if tokenizer is not None else ():
        try:
            render(tokenizer, task, task.prompt(problem, 0))
        except OscarError as error:
            raise OscarError(f"{task.source}, the prompt {problem[:40]!r}: {error}") from error
    return task


def _lengths(options: Options, usual: Sequence[int], context: int | None) -> list[int]:
    """Those of --lengths, else the usual ones that fit the model's context, else that context."""
    if options.lengths is None:
        return [length for length in usual if length <= (context or length)] or [context or 0]
    lengths = parse_numbers("--lengths", options.lengths, "4K,32K")
    if context and max(lengths) > context:
        raise OscarError(
            f"A prompt of {max(lengths):,} tokens is past the model's context of {context:,}. "
            "Use shorter --lengths, or extend the context in --sglang-args or --vllm-args."
        )
    return lengths


def _kinds(given: str | None, known: Iterable[str]) -> list[str]:
    return list(map(plain_name, known if given is None else given.split(",")))


def _lookups(options: Options, files: list[Path], tokenizer: Any, context: int | None) -> Lookups:
    if files:
        raise OscarError("The task lookups generates its own text. Leave out its --data.")
    lengths = _lengths(options, lookups.LENGTHS if context else lookups.LENGTHS[:1], context)
    sizes = layout(tokenizer, Lookups, options.sink, options.recent)
    return Lookups(sizes, lengths, _kinds(options.kinds, lookups.KINDS), options.limit)


def _niah(options: Options, files: list[Path], tokenizer: Any, context: int | None) -> Niah:
    lengths, kinds = _lengths(options, niah.LENGTHS, context), _kinds(options.needles, niah.KINDS)
    if options.lengths is None and max(lengths) < max(niah.LENGTHS):
        say(f"niah goes up to {max(lengths):,} tokens, as the model's context is {context:,}.")
    depths = niah.DEPTHS if options.depths is None else parse_numbers("--depths", options.depths, "0,50,100", least=0)
    documents = [document for file in files for document in read_texts(file)]
    texts = [text if isinstance(text, str) else " ".join(str(turn["content"]) for turn in text) for text in documents]
    sizes = layout(tokenizer, Niah, options.sink, options.recent)
    return Niah(sizes, lengths, depths, kinds, " ".join(texts), options.limit)
