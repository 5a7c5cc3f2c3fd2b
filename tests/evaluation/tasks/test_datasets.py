import csv
import gzip
import io
import json
import os
import subprocess
import sys
import tracemalloc

import pytest

from oscar_eval.tasks import datasets
from oscar_eval.tasks.suites import Gpqa, Math500
from oscar_kv.errors import OscarError
from oscar_kv.texts import tables
from tests.evaluation.tasks.helpers import (
    HUMANEVAL_ROW,
    completion,
    gpqa_rows,
    jsonl,
    lcb_row,
    prompt_of,
    right_choice,
    saved,
    serving,
)

pyarrow, parquet = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet"))
ROWS = gpqa_rows(3)


def as_csv(rows, delimiter=","):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_parquet(rows):
    parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


FORMS = {
    "bom, crlf and blank lines": ("\ufeff\n" + jsonl(ROWS).replace("\n", "\r\n\r\n")).encode(),
    "utf-16": jsonl(ROWS).encode("utf-16"),
    "gzip": gzip.compress(jsonl(ROWS).encode()),
    "json": json.dumps(ROWS, indent=2).encode(),
    "json on one line": json.dumps(ROWS).encode(),
    "json in an object": json.dumps({"data": ROWS}).encode(),
    "json by id": json.dumps({row["Record ID"]: row for row in ROWS}, indent=1).encode(),
    "other case": jsonl({k.lower().replace(" ", "_"): v for k, v in row.items()} for row in ROWS).encode(),
    "csv": as_csv(ROWS).encode(),
    "csv from a spreadsheet": (as_csv(ROWS, ";") + ";;;;;\r\n").encode("utf-8-sig"),
    "tsv in utf-16": as_csv(ROWS, "\t").encode("utf-16"),
    "parquet": as_parquet(ROWS),
    "csv with a sep line": ("sep=;\n" + as_csv(ROWS, ";")).encode(),
    "csv under a title": ("[Draft] Questions,,\n\n" + as_csv(ROWS)).encode(),
    "csv with bars, joined with cat": (as_csv(ROWS[:1], "|") + "\ufeff" + as_csv(ROWS[1:], "|")).encode(),
    "json beside a version": json.dumps({"version": 1, "tags": ["a"], "data": ROWS}).encode(),
    "pretty json lines": "\n".join(json.dumps(row, indent=1) for row in ROWS).encode("utf-32"),
    "fenced": f"```json\n{jsonl(ROWS)}```".encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_same_content_gives_the_same_task(tmp_path, form):
    (tmp_path / "data").write_bytes(FORMS[form])
    assert Gpqa([tmp_path / "data"]).fingerprint() == Gpqa([saved(tmp_path, ROWS)]).fingerprint()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"\n\n", "has no rows"),
        (jsonl(ROWS)[:-20].encode(), "line 3, column .* not valid JSON"),
        (as_parquet(ROWS)[:-20], "damaged"),
        (gzip.compress(jsonl(ROWS).encode())[:-20], "Cannot read"),
        (as_csv(ROWS).encode("cp1252"), "line 3: byte 0xe9 is not valid UTF-8"),
        (b"PK\x03\x04", "ZIP"),
        (b"// Mine\n" + jsonl(ROWS).encode(), "line 1, column 1 is not valid JSON"),
        (b"[1, 2]", "no named columns"),
        (b"[" * 100_000, "nested too deeply"),
        (as_csv(ROWS).partition("\n")[2].encode(), "no header with the columns 'Question'"),
        (jsonl([HUMANEVAL_ROW]).encode(), "column 'Question'.*'entry_point'"),
        (jsonl(ROWS[:1] * 2).encode(), "repeats the id 'rec0'"),
        (jsonl(gpqa_rows(6)).encode(), "more than 5 rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_names_the_cause(tmp_path, monkeypatch, content, cause):
    monkeypatch.setattr(datasets, "MAX_ROWS", 5)
    if content is not None:
        (tmp_path / "data").write_bytes(content)
    with pytest.raises(OscarError, match=cause) as error:
        Gpqa([tmp_path / "data"])
    assert "Made-up question" not in str(error.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("problem,answer\nIf x=2, what is x+1?,3\n", "line 2 has 3 cells under a header of 2"),
        ("problem,answer,notes\nIf x=2, what is x+1?,3,\n", "line 2 has 4 cells under a header of 3"),
        ("problem,answer,,\nIf x=2, what is x+1?,3,\n", "line 2 has 4 cells under a header of 2"),
        ("problem,answer\nHalf of 5?,2,5\n", "line 2 has 3 cells"),
        ("problem,answer,Answer\nOne?,1,2\n", "line 2 is ambiguous: it has two columns 'answer'"),
        ('{"problem": "One?", "answer": 1, "answer": 2}', "line 1 is ambiguous"),
        ('{"problem": "One?", "answer": NaN}', "no text in a column 'answer'"),
        ('{"problem": "Roots?", "answer": ["1", "2"]}', "lists 2 answers"),
        ("problem;answer\nHow much?;1,250\n", "line 2 is ambiguous.*Write 1.250 or 1250"),
    ],
)
def test_an_answer_is_never_guessed(tmp_path, content, cause):
    (tmp_path / "data").write_text(content)
    with pytest.raises(OscarError, match=cause):
        Math500([tmp_path / "data"])


@pytest.mark.parametrize(
    ("content", "right", "wrong"),
    [
        ("problem;answer\nHalf of 5, please?;2,5\n", "2.5", "25"),
        ("problem\tanswer\nHow much?\t-0,125\n", "-\\frac{1}{8}", "-125"),
        ("problem;answer\nHow much?;1.234,5\n", "1234.5", "1.2345"),
        ("problem;answer\nWhich roots?;2,5\n", "2, 5", "2"),
        ('problem,answer\nHow much?,"1,250"\n', "1250", "1.25"),
        ('problem, answer\n"One, two?", 3,\n', "3", "2"),
        ("problem,answer\nHow much?,1E-05\n", "0.00001", "1"),
        ('{"problem": "Which roots?", "answer": "2,5"}', "5, 2", "2.5"),
    ],
)
def test_numbers_as_spreadsheets_write_them(tmp_path, content, right, wrong):
    (tmp_path / "data").write_text(content)
    task = Math500([tmp_path / "data"])
    assert [task.grade("1", 0, f"\\boxed{{{reply}}}", None).score for reply in (right, wrong)] == [1, 0]


@pytest.mark.parametrize(("last", "cause"), [(b"{,}\n", "line 201, column 2"), (b"\xe9\n", "line 201: byte")])
def test_lines_are_counted_far_into_a_file(tmp_path, last, cause):
    (tmp_path / "data").write_bytes(jsonl(gpqa_rows(200)).encode() + last + jsonl(ROWS).encode())
    with pytest.raises(OscarError, match=cause):
        Gpqa([tmp_path / "data"])


def test_a_csv_file_is_streamed(tmp_path):
    (path := tmp_path / "data").write_text("problem,answer\n" + f"{'word ' * 200},1\n" * 4000)
    next(datasets.read_rows(saved(tmp_path, ROWS), []))  # imports are not counted
    tracemalloc.start()
    count = sum(row.text("answer") == "1" for row in datasets.read_rows(path, [["problem"]]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 4000 and peak < path.stat().st_size / 4


def test_one_json_value_has_a_limit_and_json_lines_do_not(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_OBJECTS", 2)
    assert len(Gpqa([saved(tmp_path, ROWS)]).problems) == 3
    (tmp_path / "data").write_bytes(FORMS["json"])
    with pytest.raises(OscarError, match=r"over 2 objects in one JSON value. Use JSON Lines"):
        Gpqa([tmp_path / "data"])


def test_only_a_parquet_file_needs_pyarrow(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    (tmp_path / "data").write_bytes(FORMS["csv"])
    assert len(Gpqa([tmp_path / "data"]).problems) == 3
    (tmp_path / "data").write_bytes(FORMS["parquet"])
    with pytest.raises(OscarError, match=r"is a Parquet file.*pip install pyarrow"):
        Gpqa([tmp_path / "data"])


HUB = {
    "Idavidrein/gpqa/resolve/main/gpqa_diamond.csv": as_csv(ROWS).encode(),
    "openai/openai_humaneval/resolve/main/openai_humaneval/test-00000-of-00001.parquet": as_parquet([HUMANEVAL_ROW]),
    "livecodebench/code_generation_lite/resolve/main/test6.jsonl": jsonl(
        [lcb_row("stdin", [("1 2", "3")], [])]
    ).encode(),
    "math-ai/aime25/resolve/main/test.jsonl": jsonl([{"id": 0, "problem": "Three?", "answer": 3}]).encode(),
    "HuggingFaceH4/MATH-500/resolve/main/test.jsonl": jsonl([{"problem": "Four?", "answer": "4"}]).encode(),
}


def hub_and_model(path, body, headers):
    if path == "/v1/chat/completions":
        code = "def root(x): return x**0.5 / 2" if "def root" in prompt_of(body) else "print(3)"
        answer = right_choice(body) if "question" in prompt_of(body) else f"```python\n{code}\n```\n\\boxed{{3}}"
        return completion(f"<think>Answer: A \\boxed{{4}}</think>{answer}")
    if "gpqa" in path and headers.get("Authorization") != "Bearer made-up":
        return 401, b"", {"X-Error-Code": "GatedRepo"}
    if (content := HUB.get(path.removeprefix("/datasets/"))) is None:
        return 404, b"", {"X-Error-Code": "EntryNotFound"}
    return 200, content, {"X-Repo-Commit": "0" * 40, "ETag": f'"{len(content)}"'}


def eval_with_hub(folder, url, *arguments, **variables):
    environment = {
        name: os.environ[name] for name in ("PATH", "PYTHONPATH", "PYTHONPYCACHEPREFIX") if name in os.environ
    }
    environment |= {"HF_HOME": str(folder / "hub"), "HF_ENDPOINT": url, "HF_HUB_DISABLE_TELEMETRY": "1", **variables}
    command = [sys.executable, "-m", "oscar_kv", "eval", *arguments, "--model", "Qwen/Qwen3-8B", "--base-url", url]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_the_five_tasks_come_from_the_hub(tmp_path, sandbox):
    tasks = ["GPQA", "HumanEval", "livecodebench", "aime25", "MATH-500"]
    with serving(hub_and_model) as url:
        done = eval_with_hub(tmp_path, url, *tasks, "--method", "bf16", "--json", HF_TOKEN="made-up")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert [row["score"]["mean"] for row in report["results"] + report["means"]] == [100, 100, 100, 100, 0, 80]
    assert [row["paper"] for row in report["results"] + report["means"]] == [56.67, 85.95, 49.01, 70, 92.59, 70.84]
    assert any("not comparable" in note and "problem_count 3 for 198" in note for note in report["notes"])
    assert not any(b"Made-up question" in file.read_bytes() for file in tmp_path.glob("oscar-eval/*/*"))


@pytest.mark.parametrize(
    ("task", "variables", "cause"), [("gpqa", {}, "is gated"), ("aime25", {"HF_HUB_OFFLINE": "1"}, "Cannot download")]
)
def test_a_failed_download_is_one_line(tmp_path, task, variables, cause):
    with serving(hub_and_model) as url:
        done = eval_with_hub(tmp_path, url, task, **variables)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and cause in line and "--data" in line
