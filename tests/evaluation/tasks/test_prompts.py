"""The task `prompts`: a user's own file, from reading it to the report."""

import json

import pytest

from oscar_eval.tasks.matching import RULES
from oscar_eval.tasks.suites import Prompts, base
from oscar_kv.errors import OscarError
from tests.evaluation.tasks.helpers import completion, events, jsonl, saved, serving

SYSTEM, ASK = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Notes.\n\nWhere, then?"}
CHAT = [SYSTEM, ASK]
CELL = json.dumps(CHAT).replace('"', '""')


def load(folder, content, rule=None):
    (folder / "mine").write_text(content if isinstance(content, str) else jsonl(content))
    return Prompts([folder / "mine"], rule=rule)


@pytest.mark.parametrize(
    "content",
    [
        [{"messages": CHAT, "answer": "Paris"}],
        [{"Prompt": CHAT, "Expected Output": ["Lutetia", "Paris"]}],
        [{"messages": CHAT, "prompt": ASK["content"], "ideal": "Paris", "tools": []}],
        [{"messages": [*CHAT, {"role": "assistant", "content": "Paris"}]}],
        [{"system": "Be brief.", "context": "Notes.", "input": "Where, then?", "answers": ["Paris"]}],
        f'messages,answer\n"{CELL}",Paris\n',
        "sep=;\nMy questions;;\nSystem;Document;Question;Target\nBe brief.;Notes.;Where, then?;['Paris', 'Lutetia']\n",
        json.dumps({"version": 2, "cases": [{"messages": CHAT, "expected": "Paris"}]}, indent=1),
    ],
)
def test_every_form_gives_the_same_chat_and_answer(tmp_path, content):
    task = load(tmp_path, content)
    assert task.prompt("1", 0) == CHAT
    assert [task.grade("1", 0, reply, None).score for reply in ("In **paris**.", "In Rome.")] == [1, 0]


@pytest.mark.parametrize(
    ("rule", "expected", "right", "wrong"),
    [
        ("contains", "New  York", ["in new\nyork.", "New York's"], ["New Yorker", "York"]),
        ("contains", 42, ["(42).", "$42.00", "40-42"], ["142", "42.5", "1.42", "-42", "42,000"]),
        ("contains", 12.5, ["It costs $12.50.", "12.500 kg"], ["12.55", "112.5", "12.5.1", "-$12.50"]),
        ("contains", "0.50", ["about .5", "0.5"], ["0.05", "5"]),
        ("contains", 2, ["2.0", "Total: 2/day", "1, 2"], ["1/2", "2/3", "\\frac{1}{2}", "2^8", "10^2", ".2", "1e-2"]),
        ("contains", 10, ["at 10: go", "10-12"], ["10:30", "9:10", "2025-10-03", "100"]),
        ("contains", "1/2", ["1/2 cup"], ["11/2", "1/2/2025"]),
        ("contains", "1.2.1", ["1.2.1."], ["1.2.10"]),
        ("contains", "1,250", ["1250 units", "1,250"], ["11,250", "1.250"]),
        ("contains", "l'été", ["L’e\u0301te\u0301"], ["l'ete"]),
        ("contains", "北京", ["首都是北京市"], ["南京"]),
        ("contains", "007", ["编号007号"], ["7"]),
        ("contains", "2*3", ["2*3"], ["23"]),
        ("exact", False, ["false", ' "False." ', "**FALSE**"], ["not false"]),
        ("regex", r"^ID-\d{3}$", ["ID-123\n"], ["id-123", "ID-1234"]),
        ("choice", "(b)", ["B", "B) Paris", "A tough one. Answer: B"], ["Answer: E", "Answer: I think not"]),
        ("math", "So 9 * 2 = 18.\n#### 18", ["9 eggs, so she makes $18.", "\\boxed{36/2}"], ["18 eggs, and 9 left"]),
    ],
)
def test_rules(tmp_path, rule, expected, right, wrong):
    task = load(tmp_path, [{"prompt": "?", "answer": expected}], rule)
    assert [reply for reply in right + wrong if task.grade("1", 0, reply, None).score] == right


def test_a_row_may_choose_its_own_rule(tmp_path):
    task = load(tmp_path, "prompt;answer;match\nHow much?;2,5;\nWhich?;yes;Exact\n")
    assert task.settings() == {"match": ["contains", "exact"]}
    assert (task.grade("1", 0, "It is 2.5 m.", None).score, task.grade("2", 0, "No, not yes.", None).score) == (1, 0)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "?"}, "no text in a column 'answer'"),
        ({"prompt": "?", "answer": ["x", " "]}, "no text in a column 'answer'"),
        ({"prompt": "?", "answer": {"text": "x"}}, "no text in a column 'answer'"),
        ({"answer": "x"}, "no text in a column 'prompt'"),
        ({"prompt": "?", "answer": "x", "expected": "y"}, "ambiguous: it has 'answer', 'expected'"),
        ({"instruction": "?", "input": "!", "answer": "x"}, "ambiguous"),
        ({"messages": [ASK, {"role": "assistant", "content": "y"}], "answer": "x"}, "chat ends with one"),
        ({"messages": [SYSTEM], "answer": "x"}, "asks nothing"),
        ({"prompt": ["?", "!"], "answer": "x"}, "holds 2 prompts"),
        ({"prompt": "?", "answer": "x", "choices": ["x", "y"]}, "would not see"),
        ({"prompt": "?", "answer": "A"}, "--match choice"),
        ({"prompt": "?", "answer": "x", "match": "fuzzy"}, "unknown match 'fuzzy'"),
        ({"prompt": "?", "answer": "(", "match": "regex"}, "no regular expression"),
        ({"prompt": "?", "answer": "Paris", "match": "choice"}, "no letter"),
        ({"prompt": "?" * 300, "answer": "x"}, "over 200 characters"),
    ],
)
def test_a_bad_row_is_named(tmp_path, monkeypatch, row, cause):
    monkeypatch.setattr(base, "MAX_PROMPT", 200)
    with pytest.raises(OscarError, match=f"mine, line 2.*{cause}"):
        load(tmp_path, [{"prompt": "Fine?", "answer": "yes"}, row])


def test_a_requests_other_fields_reach_the_server(run_eval, tmp_path):
    fields = {
        "response_format": {"type": "json_object"},
        "tools": [{"type": "function", "function": {"name": "find"}}],
        "stop": ["\n"],
    }
    data = saved(tmp_path, [{"messages": CHAT, "answer": "Paris", "chat_template_kwargs": {"thinking": True}} | fields])
    asked, calls = [], [{"function": {"name": "find", "arguments": '{"city": "Paris"}'}}]
    with serving(lambda _, body, __: asked.append(body) or completion(None, tool_calls=calls)) as url:
        report = run_eval("prompts", "--model", "m", "--data", data, "--base-url", url).report
    assert {name: asked[-1][name] for name in fields} == fields and report["results"][0]["score"]["mean"] == 100
    assert asked[-1]["chat_template_kwargs"] == {"enable_thinking": False, "thinking": True}


def test_caches_are_compared_and_new_answers_need_no_new_replies(run_eval, tmp_path):
    odd = "<b>[red]|\x1b[2J"
    rows = [{"id": odd, "messages": CHAT, "answer": "Paris"}, {"id": "b", "prompt": "And?", "answer": "Rome"}]
    command, asked = ["prompts", "--model", "m", "--data", saved(tmp_path, rows), "-o", "run"], []

    def saying(text):
        return serving(lambda _, body, __: asked.append(body) or completion(text, tokens=(900, 5)))

    with saying("Paris or Rome") as exact, saying("Rome") as packed:
        run_eval(*command, "--base-url", exact, "--method", "bf16")
        command += ["--base-url", packed, "--method", "canary"]
        report = run_eval(*command).report
        assert [row["score"]["mean"] for row in report["results"]] == [100, 50]
        row = report["results"][1]
        assert (row["difference"]["mean"], row["pairs"], row["worse"], row["better"]) == (-50, 2, [odd], [])
        assert {(body["temperature"], body["max_tokens"]) for body in asked} == {(0, 1), (0, 1024)}
        assert CHAT in [body["messages"] for body in asked] and len(asked) == 8
        shown = run_eval(*command, as_json=False).stdout
        assert RULES["contains"].meaning in shown and "prefix hit" in shown
        assert "canary does worse than bf16 on 1 (ids: <b>[red]|\\x1b[2J)" in shown
        assert "\\<b\\>\\[red\\]\\|" in (tmp_path / "run" / "report.md").read_text()

        strict = run_eval(*command, "--match", "exact").report
        assert [row["score"]["mean"] for row in strict["results"]] == [0, 50]
        assert strict["tasks"]["prompts"]["match"] == ["exact"] and run_eval("--show", "run").report == strict
        assert run_eval(*command).report == report
        saved(tmp_path, [row | {"answer": "Rome"} for row in rows])
        assert [row["score"]["mean"] for row in run_eval(*command).report["results"]] == [100, 100]
        saved(tmp_path, [rows[0], rows[1] | {"prompt": "Or?"}])
        assert "data_digest" in run_eval(*command).error
    assert len(asked) == 8 and len(events(tmp_path / "run", "reply")) == 4


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["prompts"], "Add --data FILE"),
        (["prompts", "--match", "fuzzy"], "no --match 'fuzzy'"),
        (["aime25", "--match", "exact"], "only for the task prompts"),
    ],
)
def test_a_wrong_command(run_eval, arguments, cause):
    with serving(lambda *_: completion("")) as url:
        assert cause in run_eval(*arguments, "--model", "m", "--base-url", url).error
