"""A program that was written against the last release keeps working. `released/` has what that offered."""

import json
import math

import pytest

from tests.released import interface
from tests.released.interface import DEPARTURES, RELEASE


def breaks(old, new):
    """Between two tables of commands or functions, each with its parameters."""
    found = {f"{name} is gone" for name in old if name not in new}
    for name in old.keys() & new.keys():
        for parameter, was in old[name].items():
            changes = narrowed(was, new[name][parameter]) if parameter in new[name] else ["is gone"]
            found |= {f"{name} {parameter} {change}" for change in changes}
        added = new[name].keys() - old[name].keys()
        found |= {f"{name} now needs {parameter}" for parameter in added if new[name][parameter].get("required")}
    return found


def narrowed(was, now):
    """The properties in which a flag or an argument no longer takes what it took, or means something else."""
    kept = {
        "default": was.get("required") or (not now.get("required") and now.get("default") == was.get("default")),
        "place": "place" not in was or now.get("place") == was["place"],
        "kind": now.get("kind") == was.get("kind") or (now.get("kind") == "str" and was.get("kind") != "switch"),
        "min": now.get("min", -math.inf) <= was.get("min", -math.inf),
        "max": now.get("max", math.inf) >= was.get("max", math.inf),
        "many": now.get("many") or not was.get("many"),
    }
    return [name for name, is_kept in kept.items() if not is_kept]


def test_flags():
    assert breaks(RELEASE["flags"], interface.flags()) <= DEPARTURES


def test_python_names_and_arguments():
    assert breaks(RELEASE["python"], interface.python()) == set()


def test_variables():
    assert set(RELEASE["variables"]) <= set(interface.variables())


def test_metrics_stay_in_the_manual():
    """A test of SGLang looks for them in a real server."""
    assert RELEASE["metrics"].items() <= interface.metrics().items()


def test_json_fields(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    interface.prepare(tmp_path)
    for line in interface.LINES:
        result = interface.run(line)
        assert result.exit_code == 0, (line, result.exception, result.stderr)
        interface.require_fields(line, json.loads(result.stdout))


def test_json_fields_of_the_speed_benchmarks():
    """Their own tests, which need a GPU or SGLang, check the real output."""
    for line, paths in interface.declared_fields().items():
        assert {f"{line} {path}" for path in RELEASE["json"][line] if path not in paths} <= DEPARTURES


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
    assert len(breaks({"run": {"--n": {"kind": "int", "default": 1, "min": 0}}}, {"run": now})) == 1
