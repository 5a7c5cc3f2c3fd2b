"""The whole command, against scripted servers."""

import json
import math
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest

from tests.evaluation.replay.fake import Model, chats, number, running
from tests.evaluation.tasks.helpers import completion, saved, serving

FIXTURES = Path(__file__).with_name("fixtures")
GATE = ("--no-worse-than", "fp8")


def bernoulli_kl(p, q):
    return p * math.log(p / q) + (1 - p) * math.log((1 - p) / (1 - q))


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@pytest.fixture
def replay(run_replay, tmp_path):
    def run(rows, *flags, as_json=True, **models):
        with running(**models) as servers:
            return run_replay("m", "--requests", saved(tmp_path, rows), "-o", "run", *servers, *flags, as_json=as_json)

    return run


def means(result, measure):
    return {name: own["mean"] for name, own in result.found["overall"]["measures"][measure]["caches"].items()}


@pytest.mark.parametrize(
    ("count", "sure", "status", "line"),
    [
        (20, 0.88, 0, "ours is no worse than fp8 on 20 requests"),
        (6, 0.7, 3, "ours is worse than fp8 on 6 requests in 6 conversations: its KL is 0.12 against 0.011"),
        (19, 0.88, 4, "Too few requests to tell"),
        (20, lambda n: 0.89 if n else 0.6, 4, "but may be up to"),
    ],
)
def test_the_gate(replay, count, sure, status, line):
    result = replay(chats(count), *GATE, ours=Model(sure))
    assert result.status == status and line in result.found["verdict"] and line in result.stderr
    assert means(result, "kl")["fp8"] == pytest.approx(bernoulli_kl(0.9, 0.85), rel=1e-3)
    assert means(result, "kl")["bf16-again"] == 0


def test_only_a_gate_fails_and_bf16_may_be_the_yardstick(replay):
    assert (result := replay(chats(6), as_json=False, ours=Model(0.7))).status == 0
    assert "\nours is worse than fp8" in result.stdout and "--search" not in result.stdout  # it starts servers
    result = replay(chats(6), "--no-worse-than", "bf16", ours=Model(0.7))
    assert result.status == 3 and [found["yardstick"] for found in result.report["comparisons"]] == ["bf16-again"] * 2


def test_many_short_chats_do_not_hide_worse_long_ones(replay):
    rows = chats(40) + chats(46, filler="More history. " * 200)[40:]
    result = replay(rows, *GATE, ours=Model(lambda n: 0.89 if n < 40 else 0.8))
    assert result.found["overall"]["measures"]["kl"]["difference"]["high"] < 0
    assert result.status == 3 and "6 conversations with prompts of 2K to 4K: its KL" in result.found["verdict"]


def test_kl_goes_on_along_the_reference_after_a_difference(replay):
    bf16, ours = Model(script=lambda n: "a" * 120), Model(0.8, lambda n: "aaab" + "a" * 116)
    result = replay(chats(1), bf16=bf16, fp8=Model(script=bf16.script), ours=ours)
    assert result.found["overall"]["scored_tokens"] == 121
    assert result.found["overall"]["median_first_difference"] == {"bf16-again": None, "fp8": None, "ours": 4}
    resumed = ["".join(map(chr, body["prompt"])).partition("assistant:")[2] for body in ours.bodies[1:]]
    assert resumed == ["a" * 4, "a" * 52, "a" * 100]
    (stored,) = (json.loads(file.read_text())["kl"] for file in Path("run/answers/ours").iterdir())
    assert stored[:3] + stored[4:] == pytest.approx([bernoulli_kl(0.9, 0.8)] * 120, rel=1e-3) and stored[3] > 1


@pytest.mark.parametrize(("fields", "scored"), [({}, 8), ({"response_format": {"type": "json_object"}}, 1)])
def test_kl_ends_at_the_eighth_difference_or_under_a_grammar_at_the_first(replay, fields, scored):
    ours = Model(script=lambda n: "b" * 60)
    result = replay(chats(1, max_tokens=50, **fields), ours=ours)
    assert result.found["overall"]["scored_tokens"] == len(ours.bodies) == scored
    assert means(result, "loops") == {"bf16-again": 0, "fp8": 0, "ours": 1} and means(result, "invalid_json")["ours"]


def test_changed_tool_calls_fail_whatever_the_kl(replay):
    def script(n):
        return call("find", id=n)

    ours = Model(0.9, lambda n: call("seek", id=n) if n < 4 else call("find", id=n + (n < 12)))
    result = replay(chats(20), *GATE, bf16=Model(script=script), fp8=Model(0.5, script), ours=ours)
    assert means(result, "kl")["ours"] < means(result, "kl")["fp8"]
    assert (means(result, "other_tool")["ours"], means(result, "other_call")["ours"]) == (0.2, 0.6)
    assert result.status == 3 and "changes tool calls in 60% against 0%" in result.found["verdict"]


def test_calls_and_thinking_that_a_server_has_parsed(replay):
    def parsing(arguments):
        def respond(*request):
            status, body, headers = Model()(*request)
            calls = [{"type": "function", "function": {"name": "find", "arguments": arguments}}]
            body["choices"][0]["message"] = {"content": None, "reasoning": "Look it up.", "tool_calls": calls}
            return status, body, headers

        return respond

    result = replay(chats(1), bf16=parsing('{"id": 1}'), fp8=parsing('{"id":1.0}'), ours=parsing('{"id": 2}'))
    assert means(result, "other_call") == {"bf16-again": 0, "fp8": 0, "ours": 1}


def test_requests_are_sent_as_logged_but_greedy(replay):
    fields = {"tools": [{"type": "function", "function": {"name": "f"}}], "chat_template_kwargs": {"thinking": False}}
    fields |= {"response_format": {"type": "json_object"}, "tool_choice": "required", "stop": ["END"]}
    rows, bf16 = chats(3, temperature=1, stream=True, max_completion_tokens=9, **fields), Model()
    result = replay(rows, "--concurrency", 1, bf16=bf16, ours=Model())
    expected = fields | {"temperature": 0, "max_tokens": 9}
    assert all(body.items() >= expected.items() and "stream" not in body for body in bf16.bodies)
    assert [body["messages"] for body in bf16.bodies] == [row["messages"] for row in rows + rows[::-1]]
    assert ["cache_salt" in body for body in bf16.bodies] == [False] * 3 + [True] * 3
    assert result.report["log"]["fields_not_sent"] == ["stream", "temperature"]


def test_short_requests_prove_nothing_and_turns_count_as_one_conversation(replay):
    turn = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "More. " * 300}]
    turns = [{"messages": row["messages"] + turn * count} for row in chats(2) for count in range(3)]
    result = replay(chats(25, filler="") + turns, *GATE, ours=Model())
    assert (result.status, result.found["inside_windows"]) == (4, 25)
    assert (result.found["overall"]["requests"], result.found["overall"]["conversations"]) == (6, 2)
    assert [(group["below_tokens"], group["requests"]) for group in result.found["by_length"]] == [(2048, 2), (4096, 4)]


def test_a_failed_request_gives_no_verdict_until_it_is_asked_again(replay):
    def fault(body):
        return (503, b"busy", {}) if number(str(body)) == 3 else None

    result = replay(chats(21), *GATE, "--retries", 0, ours=Model(fault=fault))
    assert result.status == 1 and result.found["missing"] == 1 and "line 4, with ours: HTTP 503" in result.stderr
    result = replay(chats(21), *GATE, bf16=(bf16 := Model()), ours=(ours := Model()))
    assert result.status == 0 and not bf16.bodies and [number(str(body)) for body in ours.bodies] == [3]


def test_a_request_that_bf16_refuses_is_skipped_only_when_asked(replay):
    bf16 = Model(fault=lambda body: (400, b"too long", {}) if number(str(body)) == 0 else None)
    assert "--skip-bad-lines" in replay(chats(21), bf16=bf16, ours=Model()).error
    result = replay(chats(21), *GATE, "--skip-bad-lines", bf16=bf16, ours=Model())
    assert result.status == 0 and list(result.report["log"]["skipped"]) == ["data.jsonl, line 1"]


def test_an_interrupted_run_keeps_its_answers(replay, monkeypatch):
    from oscar_eval.replay.folder import Folder

    def write(folder, cache, request, answer, write=Folder.write):
        if cache == "ours" and folder.has_answers(cache):
            raise KeyboardInterrupt
        write(folder, cache, request, answer)

    with monkeypatch.context() as patch:
        patch.setattr(Folder, "write", write)
        result = replay(chats(4), "--concurrency", 1, ours=Model())
    assert (result.status, result.found["missing"]) == (130, 3)
    assert not replay(chats(4), ours=(ours := Model())).found["missing"] and len(ours.bodies) == 3


def test_servers_that_cannot_be_compared_are_refused(replay, run_replay, tmp_path):
    assert "other tokens" in replay(chats(1), ours=Model(template="Today is Friday.")).error
    assert "no token ids" in replay(chats(1), ours=Model(fault=lambda _: completion("Hello"))).error
    assert "has other settings: sink" in replay(chats(1), "--sink", 4, ours=Model()).error

    def packed(path, *_):
        return (200, b'oscar_kv:window_tokens{window="sink"} 64.0', {}) if path == "/metrics" else completion("Red")

    with serving(Model(), identify=packed) as url, running(ours=Model()) as servers:
        command = ["m", "--requests", tmp_path / "data.jsonl", *servers[1:]]
        assert "runs oscar-kv's cache" in run_replay(*command, f"--base-url=bf16={url}").error
        assert "--base-url bf16=URL" in run_replay(*command).error
        assert "same --base-url" in run_replay(*command, servers[1].replace("fp8", "bf16")).error


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--base-url", "http://127.0.0.1:1/v1"], "bf16=http"),
        (["--base-url", "ours=http://127.0.0.1:1", "--search"], "leave out --method and --search"),
        (["--base-url", "ours=http://127.0.0.1:1", "--profile", "p"], "--profile is only for"),
        (["--method", "fp8"], "No cache is left"),
        (["--no-worse-than", "int9"], "no method 'int9'"),
        (["--method", "paper", "--method", "refined", "--search"], "one --method"),
    ],
)
def test_wrong_options(run_replay, flags, cause):
    assert cause in run_replay("m", "--requests", "log.jsonl", *flags).error


def test_users_text_stays_text_and_can_be_left_out(replay):
    class Page(HTMLParser):
        def __init__(self):
            super().__init__()
            self.tags, self.text = set(), ""
            self.feed(Path("run/report.html").read_text())

        def handle_starttag(self, tag, attributes):
            self.tags.add(tag)

        def handle_data(self, data):
            self.text += data

    secret = "</pre><script>secret</script>\x1b[2J"
    rows = [*chats(2, filler=secret * 12, **{secret: 1}), {secret: 1}]
    ours = Model(script=lambda n: secret)
    result = replay(rows, "--skip-bad-lines", as_json=False, ours=ours)
    page = Page()
    assert "script" not in page.tags and "mark" in page.tags and page.text.count("<script>secret</script>") > 24
    assert "\x1b" not in page.text + result.stdout + result.stderr
    assert not any(file.stat().st_mode & 0o077 for file in [Path("run"), *Path("run").rglob("*.[jh]*")])
    result = replay(rows, "--skip-bad-lines", "--no-text", ours=ours)
    assert len(result.found["worst"]) == 2 and "data.jsonl, line 3" in Page().text
    assert "secret" not in Page().text + result.stdout + Path("run/report.json").read_text()


def test_a_folder_of_format_1_opens_and_a_later_one_is_refused(replay):
    shutil.copytree(FIXTURES / "run-v1", "run")
    result = replay(chats(1), bf16=(bf16 := Model()), ours=(ours := Model()))
    assert not bf16.bodies + ours.bodies and means(result, "other_json") == {"bf16-again": 0, "fp8": 0, "ours": 1}
    next(Path("run/answers/ours").iterdir()).write_text("{")
    assert "Delete it" in replay(chats(1), ours=ours).error
    Path("run/run.json").write_text(Path("run/run.json").read_text().replace('"version": 1', '"version": 2'))
    assert "Upgrade" in replay(chats(1), ours=ours).error


def test_running_servers_need_no_torch(tmp_path):
    script = "import sys; sys.modules['torch'] = None; from oscar_kv.cli import main; main()"
    with running(ours=Model()) as servers:
        command = [sys.executable, "-c", script, "replay", "m", "--requests", saved(tmp_path, chats(1)), *servers]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 0 and "Too few requests" in ended.stdout, ended.stderr
