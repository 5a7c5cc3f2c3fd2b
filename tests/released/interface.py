"""What a program may rely on, as data: flags, JSON fields, Python arguments, variables and metrics.

`RELEASE` is the record of the last release. To record the next, replace it with the output of this, at its commit:

    PYTHONPATH=src:. python tests/released/interface.py
"""

import ast
import dataclasses
import functools
import inspect
import json
import os
import re
import shlex
import tempfile
import typing
from pathlib import Path

import torch
import typer
from typer.testing import CliRunner

import oscar_kv
from oscar_kv.cli import build_app
from tests.tiny_models import save_tiny_model

ROOT = Path(__file__).resolve().parents[2]
RELEASE = json.loads(Path(__file__).with_name("a1178a5.json").read_text())
# Changes made on purpose. CHANGELOG.md has the upgrade step of each.
DEPARTURES = {
    *(f"bench {name} [].fp8_bound_microseconds" for name in ("attention", "extend", "prefill")),  # FP8 is timed
    "bench model .drift_share",  # it measures real servers, whose times include the sampling
    # These two are as before without --traffic. With it, they are large enough to fill a card.
    "oscar-kv bench serve --chats default",
    "oscar-kv bench serve --agents default",
}

_MEMBERS = (
    *("OscarCache.nbytes", "OscarCache.reset", "OscarCache.crop", "OscarCache.reorder_cache"),
    *("OscarCache.batch_repeat_interleave", "OscarCache.batch_select_indices", "Profile.save", "Profile.method"),
    *("OscarCache.save", "OscarCache.load", "OscarCache.fork", "OscarCache.to"),
)
_WINDOWS = "--sink 4 --recent 16 --device cpu"
_EVAL = f"--model model --method bf16 --method naive --engine transformers --max-tokens 2 {_WINDOWS}"
# In the folder that `prepare` fills, and in this order.
LINES = (
    "calibrate model --tokens 512 --device cpu -o refined",
    "profile show refined",
    "generate model --profile refined --prompt 'The lamp turns all night, and ships pass.' --max-new-tokens 2 "
    + _WINDOWS,
    f"check model --profile refined --context 256 --sequences 1 --max-kl 9 {_WINDOWS}",
    f"check model --method naive --method quarot --context 1K --sequences 0 --max-recall-loss 100 {_WINDOWS}",
    f"eval gpqa niah --data gpqa=gpqa.jsonl --lengths 1K --depths 50 --needles single --seeds 2 -o tasks {_EVAL}",
    f"eval prompts --data prompts.jsonl -o prompts {_EVAL}",
    "plan model",
    "plan model --engine vllm --host-memory 8",
    "bench cache model --profile refined --context 128 --device cpu",
    "zoo list --from zoo",
)


def prepare(folder):
    save_tiny_model(folder / "model")
    choices = {"Correct Answer": "a", **{f"Incorrect Answer {number}": "bcd"[number - 1] for number in (1, 2, 3)}}
    for name, row in {"gpqa": {"Question": "Which?", **choices}, "prompts": {"prompt": "Hi", "answer": "a"}}.items():
        rows = (json.dumps(row | {next(iter(row)): f"Question {number}"}) for number in range(2))
        (folder / f"{name}.jsonl").write_text("\n".join(rows))
    (folder / "zoo" / "Tiny").mkdir(parents=True)
    for side in "kv":
        torch.save({"layers": {0: {"rotation": torch.eye(32)}}}, folder / "zoo" / "Tiny" / f"{side}_rotation.pt")


def run(line):
    return CliRunner().invoke(build_app(), [*shlex.split(line), "--json"])


def fields(value, path=""):
    """The kinds of value at each path, such as `results[].near.kl`."""
    kinds = {dict: "object", list: "list", str: "string", bool: "boolean", type(None): "null"}
    found = {path: {kinds.get(type(value), "number")}}
    inner = [(f"{path}.{name}", item) for name, item in value.items()] if isinstance(value, dict) else []
    inner += [(f"{path}[]", item) for item in value] if isinstance(value, list) else []
    for place, item in inner:
        for name, seen in fields(item, place).items():
            found[name] = found.get(name, set()) | seen
    return found


def require_fields(line, output):
    """The parsed `output` of `oscar-kv LINE --json` has every field that it had in the release, of the same kind."""
    today, old = fields(output), RELEASE["json"][line]
    lost = [path for path, kinds in old.items() if path not in today or not set(kinds) - {"null"} <= today[path]]
    assert {f"{line} {path}" for path in lost} <= DEPARTURES, f"`{line}` has lost or changed {lost}"


def declared_fields():
    """Of the commands that need a GPU or SGLang, from the code that makes their output. No kinds are known."""
    from oscar_eval.speed import attention, extend, generate, model, serve, timing

    def of_class(kind, path=""):
        for name, hint in typing.get_type_hints(kind).items():
            yield f"{path}.{name}"
            if typing.get_origin(hint) is list and dataclasses.is_dataclass(item := typing.get_args(hint)[0]):
                yield from of_class(item, f"{path}.{name}[]")

    def of_rows(function):
        returned = ast.parse(inspect.getsource(function)).body[0].body[-1]
        dicts = (node for node in ast.walk(returned) if isinstance(node, ast.Dict))
        return [f"[].{key.value}" for node in dicts for key in node.keys if isinstance(key, ast.Constant)]

    return {
        "bench attention": [f"[].{name}" for name in attention.CASES[0].describe("paper")]
        + of_rows(attention.measure)
        + of_rows(timing.comparison),
        "bench prefill": of_rows(extend.measure) + of_rows(timing.comparison),
        "bench extend": of_rows(extend.measure) + of_rows(timing.comparison),
        "bench generate": of_rows(generate.measure),
        "bench model": list(of_class(typing.get_type_hints(model.bench_model)["return"])),
        "bench serve": list(of_class(serve.Result)),
    }


def flags(command=None, name="oscar-kv"):
    """By command: each spelling of each flag, and the arguments by their place. `...` is for flags that pass on."""
    command = command or typer.main.get_command(build_app())
    own = {"...": {}} if command.context_settings.get("ignore_unknown_options") else {}
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    for parameter in command.params:
        hint, info = typing.get_args(inspect.signature(command.callback).parameters[parameter.name].annotation)
        while typing.get_args(hint):  # as in `list[Path] | None`
            hint = typing.get_args(hint)[0]
        described = {
            "kind": "switch" if getattr(parameter, "is_flag", False) else hint.__name__,
            "default": parameter.default,
            "required": parameter.required or None,
            "many": parameter.multiple or parameter.nargs < 0 or None,
            "min": info.min,
            "max": info.max,
        }
        names = [f"#{arguments.index(parameter) + 1}"] if parameter in arguments else parameter.opts
        for spelling in (*names, *parameter.secondary_opts):
            own[spelling] = {field: value for field, value in described.items() if value is not None}
    found = {name: own}
    for word, inner in getattr(command, "commands", {}).items():
        found |= flags(inner, f"{name} {word}")
    return found


def python():
    """By name: each argument's place, unless it is keyword-only, and its default. An attribute has no arguments."""
    found = {}
    for name in (*oscar_kv.__all__, *_MEMBERS):
        *owners, last = name.split(".")
        owner = functools.reduce(getattr, owners, oscar_kv)
        value = None if last in getattr(owner, "__dataclass_fields__", ()) else getattr(owner, last)
        called = callable(value) and name not in ("OscarError", "Profile")  # users build neither
        found[name] = {}
        for place, parameter in enumerate(inspect.signature(value).parameters.values() if called else ()):
            described = {} if parameter.kind is parameter.KEYWORD_ONLY else {"place": place}
            needed = parameter.default is parameter.empty
            found[name][parameter.name] = described | ({"required": True} if needed else {"default": parameter.default})
    return found


def _text(folder, pattern):
    return "\n".join(path.read_text() for path in sorted(folder.rglob(pattern)))


def variables():
    """Those that the manual names and the product's code spells."""
    names = r"\b(?:OSCAR_KV|SGLANG|OPENAI|XDG)_[A-Z_]*[A-Z]\b"
    return sorted(
        set(re.findall(names, _text(ROOT / "docs", "*.md")))
        & set(re.findall(f'"({names})"', _text(ROOT / "src", "*.py")))
    )


def metrics():
    """As the manual's table has them, each with its own labels."""
    rows = re.findall(r"^\| `(oscar_kv:\w+)(?:\{(.*?)\})?` \|", _text(ROOT / "docs", "*.md"), re.MULTILINE)
    return {name: labels.split(",") if labels else [] for name, labels in rows}


def require_metrics(page):
    """A server's /metrics, once it has sampled the drift, has every series of the release."""
    for name, labels in RELEASE["metrics"].items():
        series = re.search(rf"^{name}\{{(.*)\}} ", page, re.MULTILINE)
        assert series and all(f'{label}="' in series[1] for label in labels), f"{name} is gone or has other labels"


def _record():
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["OSCAR_KV_CACHE"] = f"{folder}/cache"
        prepare(Path(folder))
        found = {line: fields(json.loads(run(line).stdout)) for line in LINES}
    outputs = {line: {path: sorted(kinds) for path, kinds in own.items()} for line, own in found.items()}
    outputs |= {line: {path: [] for path in paths} for line, paths in declared_fields().items()}
    return {"flags": flags(), "python": python(), "json": outputs, "variables": variables(), "metrics": metrics()}


def _lines(value, depth=0):
    """JSON with a line for each flag, argument and field."""
    if depth == 3 or not value or not isinstance(value, dict):
        return json.dumps(value)
    items = (f"{' ' * (depth + 1)}{json.dumps(name)}: {_lines(item, depth + 1)}" for name, item in value.items())
    return "{\n" + ",\n".join(items) + "\n" + " " * depth + "}"


if __name__ == "__main__":
    print(_lines(_record()))
