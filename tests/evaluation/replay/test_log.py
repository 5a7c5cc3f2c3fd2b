import gzip
import json
from pathlib import Path

import pytest

from oscar_eval.replay import log, search
from oscar_kv.errors import OscarError
from tests.evaluation.tasks.helpers import jsonl

TOOLS = [{"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}]
CALL = {"id": "c00020000", "type": "function", "function": {"name": "find", "arguments": '{"id": 7}'}}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " Cafe\u0301?\r\n"},  # not normalized: the model read it like this
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "Found.", "tool_call_id": "c00020000"},
]
REQUEST = {"messages": CHAT, "tools": TOOLS}
REPLY = {"role": "assistant", "content": "It is here."}
SHAREGPT = [
    {"from": "human", "value": CHAT[1]["content"]},
    {"from": "function_call", "value": '{"name": "find", "arguments": {"id": 7}}'},
    {"from": "observation", "value": "Found."},
    {"from": "gpt", "value": "It is here."},
]
ROWS = [REQUEST, {"prompt": "Once upon "}, {"prompt": [[1, 2]], "max_tokens": 5}]


def read(content, limit=None, skip_bad=False):
    Path("log").write_bytes(content if isinstance(content, bytes) else content.encode())
    return log.read_log(Path("log"), 64, limit, skip_bad)


def bodies(content):
    return [request.body for request in read(content).requests]


@pytest.mark.parametrize(
    "row",
    [
        REQUEST,
        REQUEST | {"response": {"choices": [{"message": REPLY}]}, "tool_choice": "auto", "stop": None},
        REQUEST | {"parallel_tool_calls": True, "continue_final_message": False},
        REQUEST | {"messages": [*CHAT, REPLY], "max_tokens": 4096.0},
        {"request": REQUEST, "response": REPLY},
        {"request": {"body": json.dumps(REQUEST)}},
        {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": REQUEST},
        {"conversations": SHAREGPT, "system": "Be brief.", "tools": json.dumps([TOOLS[0]["function"]])},
        {
            "Messages": [CHAT[0] | {"content": [{"type": "text", "text": "Be brief."}]}, *CHAT[1:]],
            "extra_body": {"tools": TOOLS},
        },
        {
            "functions": [TOOLS[0]["function"]],
            "messages": [
                *CHAT[:2],
                {"role": "assistant", "function_call": CALL["function"]},
                {"role": "function", "content": "Found."},
            ],
        },
    ],
)
def test_each_shape_gives_the_same_request(row):
    assert bodies(jsonl([row])) == [REQUEST | {"max_tokens": 64}]


@pytest.mark.parametrize(
    "content",
    [
        jsonl(ROWS).encode("utf-8-sig"),
        jsonl(ROWS).encode("utf-16"),
        "\n" + jsonl(ROWS).replace("\n", "\r\n\r\n"),
        gzip.compress(jsonl(ROWS).encode(), mtime=0),
        f"```json\n{jsonl(ROWS)}```\n",
        f"```json\n{json.dumps(ROWS, indent=1)}\n```\n",
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        json.dumps({"data": ROWS}, indent=2),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
    ],
    ids=range(10),
)
def test_a_file_reads_the_same_however_it_is_saved(content):
    assert bodies(content) == bodies(jsonl(ROWS))
    assert [body.get("prompt") for body in bodies(content)] == [None, "Once upon ", [1, 2]]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"messages": [{"role": "us', "not valid JSON"),
        ('tent": "Hi"}]}', "not valid JSON"),
        ('{"custom_id": "1", "response": {"body": {}}}', "only 'custom_id', 'response'"),
        ('{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "not text"),
        ('{"messages": [{"role": "pirate", "content": "Hi"}]}', "unknown role 'pirate'"),
        ('{"messages": [{"role": "assistant", "content": "Hi"}]}', "asks nothing"),
        ('{"prompt": "a", "messages": [{"role": "user", "content": "b"}]}', "ambiguous"),
        ('{"prompt": ["a", "b"]}', "its own line"),
        ('{"prompt": "a", "max_tokens": "many"}', "max_tokens"),
        ('{"prompt": "\\ud83d"}', "half of a character"),
        ('{"prompt": "a", "max_tokens": NaN}', "max_tokens"),
        ('{"prompt": "a", "logit_bias": {"1": NaN}}', "NaN"),
        ("7", "no request"),
        ('{"a":' * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:24],
)
@pytest.mark.parametrize("at", [0, 2])
def test_a_bad_line_is_named_and_the_others_are_kept(line, cause, at, capsys):
    content = jsonl(ROWS[:at]) + line + "\n" + jsonl(ROWS[at:])
    with pytest.raises(OscarError, match="--skip-bad-lines"):
        read(content)
    assert f"line {at + 1}" in (said := capsys.readouterr().err) and cause in said
    found = read(content, skip_bad=True)
    assert len(found.requests) == 3 and list(found.skipped) == [f"log, line {at + 1}"]


def test_copies_limits_and_empty_files(monkeypatch):
    assert read(jsonl(ROWS * 2)).repeats == 3
    assert read(jsonl(ROWS) + "{", limit=2).is_cut and not read(jsonl(ROWS), limit=3).is_cut
    with pytest.raises(OscarError, match="no request"):
        read("\n")
    for name, most in (("MAX_REQUESTS", 2), ("MAX_CHARACTERS", 100)):
        monkeypatch.setattr(log, name, most)
        with pytest.raises(OscarError, match=f"over {most} "):
            read(jsonl(ROWS))


def test_no_conversation_is_both_calibrated_on_and_judged():
    def chat(number, turns):
        return {"messages": [CHAT[0], *[{"role": "user", "content": str(number)}, REPLY] * turns]}

    requests = read(jsonl(chat(number, turns) for turns in (2, 1, 3) for number in range(8))).requests
    assert [len(turns) for turns in log.by_conversation(requests)] == [3] * 8
    held, rest = ({request.body["messages"][1]["content"] for request in part} for part in search.split(requests))
    assert (len(held), len(rest), held & rest) == (2, 6, set())
