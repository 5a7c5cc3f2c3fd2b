import collections
import socket
import threading

import pytest

from oscar_eval.tasks.runners import http
from tests.evaluation.tasks.helpers import (
    completion,
    events,
    gpqa_rows,
    question_number,
    right_choice,
    same_server,
    saved,
    serving,
)
from tests.evaluation.tasks.test_niah import asked
from tests.tiny_models import tiny_tokenizer


@pytest.fixture
def ask(run_eval, tmp_path):
    """Ask made-up questions of a server that answers with `respond(body, headers, try)`."""

    def run(respond, *arguments, count=4, path=""):
        tries = collections.Counter()

        def counted(where, body, headers):
            assert where == "/v1/chat/completions"
            tries[question_number(body)] += 1
            return respond(body, headers, tries[question_number(body)])

        with serving(counted) as url:
            data = saved(tmp_path, gpqa_rows(count))
            result = run_eval("gpqa", "--model", "m", "--data", data, "--base-url", url + path, "-o", "run", *arguments)
        result.tries, result.row = tries, result.report["results"][0]
        return result

    return run


def right(body, *_):
    return completion(right_choice(body))


@pytest.mark.parametrize("path", ["", "/v1/", "/v1/chat/completions"])
def test_requests_have_the_papers_sampling_and_their_own_seeds(ask, monkeypatch, tmp_path, path):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-key")
    seen = []

    def respond(body, headers, _):
        seen.append((body, headers["Authorization"]))
        return right(body)

    assert ask(respond, "--seeds", 2, path=path).row["score"]["mean"] == 100
    assert len({body["seed"] for body, _ in seen}) == 8
    for body, key in seen:
        assert [body[name] for name in ("temperature", "top_p", "top_k", "max_tokens")] == [1, 0.95, 40, 32768]
        assert key == "Bearer made-up-key"
    assert not any(b"made-up-key" in file.read_bytes() for file in (tmp_path / "run").iterdir())


def test_a_key_that_the_server_quotes_is_not_stored(ask, monkeypatch, tmp_path):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-key")
    assert ask(lambda *_: (400, b"No budget for made-up-key", {})).row["failed"] == 4
    stored = b"".join(file.read_bytes() for file in (tmp_path / "run").iterdir())
    assert b"No budget for [key]" in stored and b"made-up-key" not in stored


FAULTS = {
    "429": (429, b"slow down", {"Retry-After": "0"}),
    "500": (500, b"oops", {}),
    "hang-up": (None, b"", {}),
    "no body": (200, b"", {}),
    "a web page": (200, b"<html>", {}),
    "no choices": (200, {"choices": []}, {}),
    "no content": completion(None, tokens=None),
    "no tokens": completion("", tokens=(400, 0)),
    "aborted": completion("Answer: A", "abort"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_tried_again_and_is_never_a_wrong_answer(ask, fault):
    def respond(body, _, attempt):
        return FAULTS[fault] if attempt < 3 or question_number(body) == 0 else right(body)

    result = ask(respond, "--retries", 3)
    assert result.tries == {0: 4, 1: 3, 2: 3, 3: 3}
    assert (result.row["score"]["mean"], result.row["graded"], result.row["failed"]) == (100, 3, 1)
    assert "partial" in result.error and not result.report["complete"] and "PARTIAL" in result.report["notes"][0]


def test_a_model_that_keeps_stopping_at_once_is_wrong(ask):
    result = ask(lambda *_: completion("", tokens=(400, 1)))
    assert set(result.tries.values()) == {2} and not result.error
    assert (result.row["score"]["mean"], result.row["empty"]) == (0, 4)


def test_thinking_in_its_own_field_is_saved_but_not_graded(ask, tmp_path):
    result = ask(lambda body, *_: completion(None, "length", reasoning_content=right_choice(body)))
    assert (result.row["score"]["mean"], result.row["cut_off"], result.row["failed"]) == (0, 100, 0)
    assert events(tmp_path / "run", "reply")[0]["text"].startswith("<think>Answer: ")


@pytest.mark.parametrize(
    ("shown", "score"),
    [
        (completion("Red"), 100),
        (completion("<think>Hm</think>Red"), 100),
        (completion("Red", reasoning_content="Hm"), 100),
        (completion("Hm</think>Red"), 0),
        (completion("Hm", "length"), None),
    ],
)
def test_without_the_template_the_server_shows_whether_a_cut_off_reply_was_thinking(run_eval, tmp_path, shown, score):
    def identify(path, body, _):
        return shown if body and body["chat_template_kwargs"]["enable_thinking"] else same_server(path)

    with serving(lambda _, body, __: completion(right_choice(body), "length"), identify=identify) as url:
        result = run_eval("gpqa", "--model", "m", "--data", saved(tmp_path, gpqa_rows(1)), "--base-url", url)
    assert (
        "Give --tokenizer" in result.error if score is None else result.report["results"][0]["score"]["mean"] == score
    )


def test_a_short_context_limits_the_reply_and_a_long_prompt_fails_alone(ask):
    def respond(body, *_):
        too_long = "max_tokens" in body or question_number(body) == 0
        return (400, b"exceeds the model's maximum context length \x1b[2J", {}) if too_long else right(body)

    result = ask(respond)
    assert (result.row["graded"], result.row["failed"], result.tries[0]) == (3, 1, 2)
    assert "context length" in result.stderr and "\x1b" not in result.stderr


@pytest.mark.parametrize(
    ("response", "fix"),
    [
        ((401, b"", {}), "OPENAI_API_KEY"),
        ((404, b"\x1b[2J", {}), "--model"),
        ((400, b"Unknown: top_k", {}), "--top-k 0"),
    ],
)
def test_what_no_retry_can_mend_ends_the_run(ask, response, fix):
    result = ask(lambda *_: response, "--concurrency", 1)
    assert fix in result.error and result.error.isprintable() and result.tries == {0: 1}


def test_a_slow_reply_times_out(ask):
    release = threading.Event()
    result = ask(lambda body, *_: release.wait(60) and right(body), "--timeout", 0.1, "--retries", 0, count=1)
    release.set()
    assert result.row["failed"] == 1 and "--timeout" in result.stderr


def test_a_server_that_is_down_ends_the_run_at_once(run_eval, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url, data = f"http://127.0.0.1:{closed.getsockname()[1]}", saved(tmp_path, gpqa_rows(1))
        assert "the connection failed" in run_eval("gpqa", "--model", "m", "--data", data, "--base-url", url).error


def test_a_server_that_keeps_failing_ends_the_run_early(ask):
    result = ask(lambda *_: (500, b"", {}), "--concurrency", 1, "--retries", 1, count=100)
    assert "in a row" in result.error and (result.row["failed"], result.row["score"]) == (http.GIVE_UP_AFTER, None)


def test_a_finished_reply_that_the_server_took_for_thinking_is_graded(ask):
    assert ask(lambda body, *_: completion(None, reasoning_content=right_choice(body))).row["score"]["mean"] == 100


@pytest.mark.parametrize("takes_extras", [True, False])
def test_thinking_and_its_tags_are_asked_for_where_the_server_allows(run_eval, tmp_path, takes_extras):
    seen, extras = [], {"skip_special_tokens": False, "top_k": -1}
    extras["chat_template_kwargs"] = {"enable_thinking": True, "thinking": True}

    def identify(path, body, _):
        return (400, b"Unknown field", {}) if not takes_extras and extras.keys() & (body or {}) else same_server(path)

    with serving(lambda _, body, __: seen.append(body) or right(body), identify=identify) as url:
        run_eval("gpqa", "--model", "m", "--data", saved(tmp_path, gpqa_rows(1)), "--base-url", url, "--top-k", 0)
    assert [{name: body[name] for name in extras if name in body} for body in seen] == [extras if takes_extras else {}]


SERVER = {"token": "Red", "logprob": -0.1, "tokens": 9, "fingerprint": "vllm-1", "cache": "auto", "bits": 2.25}
SERVER |= {"sink": 64, "recent": 256}


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"logprob": -0.12}, None),
        ({"logprob": -0.5}, "answer"),
        ({"token": "Blue"}, "answer"),
        ({"tokens": 12}, "chat template"),
        ({"fingerprint": "vllm-2"}, "configuration"),
        ({"cache": "int2"}, "configuration"),
        ({"bits": 3.0}, "profile"),
        ({"recent": 128}, "window size"),
        ({"sink": 256, "recent": 64}, "window size"),
    ],
)
def test_another_server_at_the_same_address_never_gets_the_saved_replies(run_eval, tmp_path, change, part):
    now = dict(SERVER)

    def identify(path, *_):
        _, body, _ = completion(now["token"], tokens=(now["tokens"], 1))
        body["choices"][0]["logprobs"] = {"content": [now]}
        metrics = [f'oscar_kv:bits_per_element{{tp_rank="0"}} {now["bits"]}']
        metrics += [f'oscar_kv:window_tokens{{tp_rank="0",window="{name}"}} {now[name]}' for name in ("sink", "recent")]
        pages = {"/server_info": {"kv_cache_dtype": now["cache"]}, "/metrics": "\n".join(metrics).encode()}
        return 200, pages.get(path, body | {"system_fingerprint": now["fingerprint"]}), {}

    with serving(lambda _, body, __: right(body), identify=identify) as url:
        command = ("gpqa", "--model", "m", "--data", saved(tmp_path, gpqa_rows(1)), "--base-url", url)
        first = run_eval(*command).report
        now |= change
        again = run_eval(*command)
    assert first["complete"] and (f"its {part}" in again.error if part else again.report == first)


def test_requests_run_side_by_side_up_to_the_limit(ask):
    together, free, refused = threading.Barrier(3, timeout=60), threading.Semaphore(3), []

    def respond(body, *_):
        if not free.acquire(blocking=False):
            refused.append(body)
        together.wait()
        free.release()
        return right(body)

    assert ask(respond, "--concurrency", 3, count=9).row["graded"] == 9 and not refused


@pytest.mark.parametrize(("has_prefix_cache", "switch"), [(True, "enable_thinking"), (False, "thinking")])
def test_a_haystack_is_sent_twice_so_that_the_question_reads_the_cache(run_eval, tmp_path, has_prefix_cache, switch):
    tokenizer, seen = tiny_tokenizer(), []
    tokenizer.chat_template += "{% if " + switch + " %}<think>{% endif %}"
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "tokenizer" / "config.json").write_text('{"model_type": "llama"}')

    def respond(_, body, __):
        seen.append(body)
        response = completion(" ".join(asked(body["messages"][0]["content"])), "length", (1900, 9))
        response[1]["usage"]["prompt_tokens_details"] = {"cached_tokens": 1600 * has_prefix_cache}
        return response

    with serving(respond) as url:
        arguments = ("--base-url", url, "--tokenizer", "tokenizer", "--lengths", "2k", "--limit", 1)
        report = run_eval("niah", "--model", "m", *arguments).report
    assert [body["max_tokens"] for body in seen] == [1, 128] and seen[0]["messages"] == seen[1]["messages"]
    assert (seen[1]["temperature"], seen[1]["chat_template_kwargs"]) == (0, {switch: False})
    assert report["needles"] == [{"method": "served", "length": 2048, "depth": 0, "samples": 1, "score": 100}]
    assert any("prefix hit" in note for note in report["notes"]) != has_prefix_cache
