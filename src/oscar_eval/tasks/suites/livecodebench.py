"""LiveCodeBench's code generation (Jain et al., 2024). The expected outputs never enter the sandbox."""

import base64
import datetime
import json
import math
import pickletools
import re
import zlib
from collections.abc import Iterable, Sequence
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any

from oscar_eval.tasks.datasets import Row
from oscar_eval.tasks.replies import extract_code
from oscar_eval.tasks.sandbox import Sandbox
from oscar_eval.tasks.suites.base import DatasetTask, Verdict
from oscar_kv.errors import OscarError
from oscar_kv.texts.decoding import MAX_VALUE

TOLERANCE = 1e-5  # absolute or relative; the loosest that the contests' own judges commonly allow
NEAR_MISS = "wrong output, but only by the rounding of decimals"

# LeetCode's judge has these names in scope, and solutions rely on it. `builtins` comes last for pow(a, b, modulus).
_MODULES = (
    *("string", "re", "datetime", "collections", "heapq", "bisect", "copy", "math", "random", "statistics"),
    *("itertools", "functools", "operator", "io", "sys", "json", "typing", "builtins"),
)
# The modules themselves follow their contents, or `bisect`, `copy` and `random` would be the functions of those names.
_PRELUDE = "".join(f"from {module} import *\n" for module in _MODULES) + f"import {', '.join(_MODULES)}\n"
_PRELUDE += "sys.setrecursionlimit(50000)\nsys.set_int_max_str_digits(0)\n"
# The result goes on a line of its own, after whatever the solution prints.
_CALL = """
import json as _json, sys as _sys
_function = getattr(Solution(), {name!r}) if "Solution" in globals() else globals()[{name!r}]
_result = _function(*[_json.loads(_line) for _line in _sys.stdin if _line.strip()])
_sys.stdout.write("\\n" + _json.dumps(_result, default=lambda value: value.tolist()))
"""


class LiveCodeBench(DatasetTask):
    name = "livecodebench"
    runs_code = True
    repository = "livecodebench/code_generation_lite"
    columns = (("question_content",), ("public_test_cases", "private_test_cases"))
    id_columns = ("question_id", "id")
    grader = 3

    def __init__(
        self, data: Sequence[Path] = (), limit: int | None = None, version: str = "v6", dates: str | None = None
    ) -> None:
        self.files, self._dates = _files(version), None if dates is None else _window(dates)
        super().__init__(data, limit)
        if dates:
            self.source += f", contests {dates}"
        if public := sum(not problem["private"] for problem in self.problems.values()):
            self.source += f", {public} with public tests only"

    def select(self, rows: Iterable[Row]) -> Iterable[Row]:
        if self._dates is None:
            return rows
        first, last = self._dates
        return (row for row in rows if first <= _contest_date(row) <= last)

    def read(self, row: Row) -> dict[str, Any]:
        problem: dict[str, Any] = {
            "question": row.text("question_content").strip(),
            "starter": row.text("starter_code", default="").rstrip(),
            "private": row.get("private_test_cases") or [],  # left encoded, at a fraction of the size
        }
        try:
            problem["public"] = decode_tests(row.get("public_test_cases") or [])
            kinds = {test["testtype"] for test in problem["public"] + decode_tests(problem["private"])}
            if not kinds:
                raise ValueError("there are none")
            metadata = row.get("metadata") or {}
            named = (json.loads(metadata) if isinstance(metadata, str) else metadata).get("func_name")
            started = re.search(r"(?m)^[ \t]*def (\w+)\(", problem["starter"])
            problem["function"] = (named or (started and started[1])) if "functional" in kinds else None
            if "functional" in kinds and not problem["function"]:
                raise ValueError("neither metadata.func_name nor starter_code names the function")
        except (ValueError, AttributeError, zlib.error) as error:
            raise OscarError(f"{row.where} has unusable tests ({error!s:.200}). Use LiveCodeBench's files.") from error
        return problem

    def prompt(self, problem: str, seed: int) -> str:
        question, starter = self.problems[problem]["question"], self.problems[problem]["starter"]
        if starter:
            task = f"Solve this in Python by completing the code below.\n\n```python\n{starter}\n```"
        else:
            task = "Solve this with a Python program that reads standard input and writes standard output."
        return f"{question}\n\n{task}\n\nEnd your reply with the whole solution in one ```python block."

    def grade(self, problem: str, seed: int, answer: str, sandbox: Sandbox | None) -> Verdict:
        assert sandbox is not None
        function, public, private = (self.problems[problem][part] for part in ("function", "public", "private"))
        source = _PRELUDE + extract_code(
            answer, rf"def {re.escape(function)}\(" if function else r"input|stdin|open\(0"
        )
        if function:
            source += _CALL.format(name=function)
        missed = None  # the benchmark's verdict stands; the later tests only tell whether that was a near miss
        for number, test in enumerate(public + decode_tests(private), 1):
            outcome = sandbox.run(source, test["input"].removesuffix("\n") + "\n", as_script=not function)
            output = outcome.output.rpartition("\n")[2] if function else outcome.output
            if outcome.error or not (_same_value if function else _same_lines)(output, test["output"]):
                if outcome.error or not _is_near(output, test["output"]):
                    return Verdict(0, f"test {number}: {outcome.error or 'wrong output'}")
                missed = missed or number
        return Verdict(0, f"test {missed}: {NEAR_MISS}") if missed else Verdict(1)


def decode_tests(stored: Any) -> list[dict[str, str]]:
    """A list, its JSON, or base64 of zlib of that JSON as a pickled string."""
    if isinstance(stored, str) and not stored.lstrip().startswith("["):
        inflater = zlib.decompressobj()
        pickled = inflater.decompress(base64.b64decode(stored), MAX_VALUE)
        if inflater.unconsumed_tail:
            raise ValueError(f"they take more than {MAX_VALUE:,} bytes")
        # The pickle is only parsed, never run.
        texts = [text for code, text, _ in pickletools.genops(pickled) if "UNICODE" in code.name]
        if len(texts) != 1:
            raise ValueError("the pickle holds more than text")
        stored = texts[0]
    tests = json.loads(stored) if isinstance(stored, str) else stored
    if not isinstance(tests, list) or not all(
        isinstance(test.get("input"), str)
        and isinstance(test.get("output"), str)
        and test.get("testtype") in ("stdin", "functional")
        for test in tests
    ):
        raise ValueError("each needs an input, an output, and the testtype stdin or functional")
    return tests


def _same_value(output: str, expected: str) -> bool:
    try:
        return bool(json.loads(output) == json.loads(expected))
    except (ValueError, RecursionError):
        return False


def _same_lines(output: str, expected: str) -> bool:
    """As the benchmark compares: line by line, as text or else as exact decimals."""
    ours, theirs = (text.strip().split("\n") for text in (output, expected))
    try:
        return len(ours) == len(theirs) and all(
            a.strip() == b.strip() or list(map(Decimal, a.split())) == list(map(Decimal, b.split()))
            for a, b in zip(ours, theirs, strict=True)
        )
    except InvalidOperation:
        return False


def _is_near(output: str, expected: str) -> bool:
    """Whether they differ only in numbers that are expected with a decimal point, and there within the tolerance."""
    ours, theirs = (re.findall(r"[^\s,\[\]]+|[\n,\[\]]", text.strip()) for text in (output, expected))
    try:
        return len(ours) == len(theirs) and all(
            a == b or ("." in b and math.isclose(float(a), float(b), rel_tol=TOLERANCE, abs_tol=TOLERANCE))
            for a, b in zip(ours, theirs, strict=True)
        )
    except ValueError:
        return False


def _files(version: str) -> list[str]:
    """The data set's own names: v6 is one file, v4_v6 a range, and release_v6 all up to it."""
    match = re.fullmatch(r"(?:v([1-9])_)?v([1-9])", version.lower().replace("release", "v1"))
    if not (numbers := match and range(int(match[1] or match[2]), int(match[2]) + 1)):
        raise OscarError(f"There is no LiveCodeBench version {version!r}. Use a name like v6, v4_v6 or release_v6.")
    return [f"test{number if number > 1 else ''}.jsonl" for number in numbers]


def _window(dates: str) -> tuple[datetime.date, datetime.date]:
    try:
        first, last = (part and datetime.date.fromisoformat(part) for part in dates.split(":"))
    except ValueError as error:
        raise OscarError(f"Cannot read the dates {dates!r}. Write them like 2025-02-01:2025-05-01.") from error
    return first or datetime.date.min, last or datetime.date.max


def _contest_date(row: Row) -> datetime.date:
    try:
        return datetime.date.fromisoformat(str(row.get("contest_date"))[:10])
    except ValueError as error:
        raise OscarError(f"{row.where} has no contest_date like 2025-02-01. Drop --lcb-dates.") from error
