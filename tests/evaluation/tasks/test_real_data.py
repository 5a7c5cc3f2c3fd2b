"""The graders on the benchmarks' own data, in the folder that OSCAR_KV_TEST_DATA names."""

import json
import os
from pathlib import Path

import pytest

from oscar_eval.tasks.suites import Aime25, HumanEval, LiveCodeBench, Math500

FOLDER = Path(os.environ.get("OSCAR_KV_TEST_DATA", "")).resolve()

# Model-written. By the data set's question_id: a right program, and one piece of it with a wrong replacement.
PROGRAMS = {
    "1873_A": (
        "for _ in range(int(input())):\n    print('YES' if any(a == b for a, b in zip(input(), 'abc')) else 'NO')",
        ("any", "all"),
    ),
    "abc387_b": (
        "x = int(input())\nprint(sum(i * j for i in range(1, 10) for j in range(1, 10) if i * j != x))",
        ("!= x", "!= 1"),
    ),
    "abc377_b": (
        "rows = sys.stdin.read().split()\n"
        "print(sum('#' not in row for row in rows) * sum('#' not in column for column in zip(*rows)))",
        (") * sum", ") + sum"),
    ),
    "abc336_b": ("n = int(input())\nprint((n & -n).bit_length() - 1)", ("- 1", "")),
    "3708": (
        "class Solution:\n    def zigzagTraversal(self, grid: List[List[int]]):\n"
        "        return [x for i, row in enumerate(grid) for x in (row[::-1] if i % 2 else row)][::2]",
        ("row[::-1]", "row"),
    ),
    "3567": (
        "class Solution:\n    def convertDateToBinary(self, date):\n"
        "        return '-'.join(f'{int(part):b}' for part in date.split('-'))",
        (":b", ":02b"),
    ),
    "2730": (
        "class Solution:\n    def maximumOr(self, nums, k):\n"
        "        return max(reduce(or_, nums[:i] + nums[i + 1 :], x << k) for i, x in enumerate(nums))",
        ("<< k", "<< 1"),
    ),
}


def load(kind, *names):
    paths = [FOLDER / name for name in names]
    if not all(path.is_file() for path in paths):
        pytest.skip(f"needs {' and '.join(names)} in the folder that OSCAR_KV_TEST_DATA names")
    task = kind(paths)
    rows = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
    return task, dict(zip(task.problems, rows, strict=True))


def count_right(task, answers, sandbox=None):
    right = sum(task.grade(name, 0, answer, sandbox).score for name, answer in zip(task.problems, answers, strict=True))
    print(f"{task.name}: {right:.0f} of {len(task.problems)}")
    return right


def test_humaneval(sandbox):
    task, rows = load(HumanEval, "humaneval.jsonl")
    whole = [f"```python\n{row['prompt']}{row['canonical_solution']}\n```" for row in rows.values()]
    assert count_right(task, whole, sandbox) == 164
    assert count_right(task, [row["canonical_solution"] for row in rows.values()], sandbox) == 164
    assert count_right(task, [f"```python\n{row['prompt']}    pass\n```" for row in rows.values()], sandbox) == 0


def test_math500():
    task, rows = load(Math500, "math500.jsonl")
    solutions = [row["solution"] for row in rows.values()]
    assert count_right(task, solutions) >= 495
    assert count_right(task, solutions[1:] + solutions[:1]) < 10


def test_aime25():
    task, rows = load(Aime25, "aime25.jsonl")
    answers = [int(row["expected_answer"]) for row in rows.values()]
    assert count_right(task, [f"So it is $\\boxed{{{answer}}}$." for answer in answers]) == 30
    assert count_right(task, [f"\\boxed{{{answer:03}}}" for answer in answers]) == 30
    assert count_right(task, [f"\\boxed{{{answer + 1}}}" for answer in answers]) == 0


def test_livecodebench(sandbox):
    task, _ = load(LiveCodeBench, "lcb-full-record.jsonl", "lcb-public-only.jsonl")
    programs = [PROGRAMS[name] for name in task.problems]
    assert count_right(task, [code for code, _ in programs], sandbox) == 7
    assert count_right(task, [code.replace(*fault) for code, fault in programs], sandbox) == 0
    # This one knows the public test by heart, so only the encoded private ones can catch it.
    by_heart = task.grade("1873_A", 0, "print('YES\\nYES\\nYES\\nNO\\nNO\\nYES')", sandbox)
    assert by_heart.detail == "test 2: wrong output"
