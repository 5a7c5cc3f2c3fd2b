"""A program that was written against a release keeps working. `released/` has what each release offered."""

import json
import math
from pathlib import Path

import pytest

from tests.released import interface

ROOT = Path(__file__).parents[1]
# `plan` predicts what SGLang will do, and SGLang's own fraction depends on the card's size.
DEPARTURES = {"oscar-kv plan --mem-fraction-static was {'kind': 'float', 'default': 0.83} and is {'kind': 'float'}"}


@pytest.fixture(params=interface.RELEASES)
def release(request):
    return interface.RELEASES[request.param]


def breaks(old, new, is_kept):
    """Between two tables of commands or functions, each with its parameters."""
    found = [f"{name} is gone" for name in old if name not in new]
    for name in old.keys() & new.keys():
        for parameter, was in old[name].items():
            if (now := new[name].get(parameter)) is None or not is_kept(was, now):
                found.append(f"{name} {parameter} was {was} and is {now}")
        added = new[name].keys() - old[name].keys()
        found += [f"{name} now needs {parameter}" for parameter in added if new[name][parameter].get("required")]
    return sorted(found)


def keeps_argument(was, now):
    same_default = was.get("required") or (not now.get("required") and now.get("default") == was.get("default"))
    return same_default and ("place" not in was or now.get("place") == was["place"])


def keeps_flag(was, now):
    """It takes every value that it took."""
    kind = now.get("kind") == was.get("kind") or (now.get("kind") == "str" and was.get("kind") != "switch")
    low, high = (
        now.get("min", -math.inf) <= was.get("min", -math.inf),
        now.get("max", math.inf) >= was.get("max", math.inf),
    )
    return keeps_argument(was, now) and kind and low and high and (now.get("many") or not was.get("many"))


def test_flags(release):
    assert set(breaks(release["flags"], interface.flags(), keeps_flag)) <= DEPARTURES


def test_python_names_and_arguments(release):
    assert breaks(release["python"], interface.python(), keeps_argument) == []


def test_variables(release):
    assert set(release["variables"]) <= set(interface.variables(ROOT))


def test_metrics_stay_in_the_manual(release):
    """A test of SGLang looks for them in a real server."""
    assert release["metrics"].items() <= interface.metrics(ROOT).items()


def test_json_fields(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    interface.prepare(tmp_path)
    for line in interface.LINES:
        result = interface.run(line)
        assert result.exit_code == 0, (line, result.exception, result.stderr)
        interface.require_fields(line, json.loads(result.stdout))


def test_json_fields_of_the_speed_benchmarks(release):
    """Their own tests, which need a GPU or SGLang, check the real output."""
    for line, paths in interface.declared_fields().items():
        assert any(line in one["json"] for one in interface.RELEASES.values()), f"No release has a record of `{line}`."
        assert release["json"].get(line, {}).keys() <= set(paths), line


@pytest.mark.parametrize(
    "now",
    [
        {},
        {"--n": {"kind": "int", "default": 2, "min": 0}},
        {"--n": {"kind": "int", "default": 1, "min": 1}},
        {"--n": {"kind": "switch", "default": 1}},
        {"--n": {"kind": "int", "required": True}},
        {"--n": {"kind": "int", "default": 1}, "--new": {"kind": "int", "required": True}},
    ],
)
def test_a_change_that_would_break_a_program_is_seen(now):
    assert len(breaks({"run": {"--n": {"kind": "int", "default": 1, "min": 0}}}, {"run": now}, keeps_flag)) == 1
