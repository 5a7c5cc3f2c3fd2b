import collections
import json
import re
import threading

import pytest

from oscar_eval.tasks.runners.decoder import Decoder
from oscar_eval.tasks.suites import Lookups, lookups
from oscar_eval.tasks.suites.base import Layout
from oscar_kv.errors import OscarError
from tests.evaluation.tasks.helpers import completion, events, prompt_of, serving
from tests.tiny_models import save_tiny_model


def thirds(texts):
    return [len(text) / 3 for text in texts]


def solve(prompt):
    """Read the question and find its entry, as a model must. Returns the reply and the entry's match."""
    if asked := re.search(r"code of (\w+ \w+)\?", prompt):
        (found,) = re.finditer(rf"of {asked[1]} is (\d+)", prompt)
        return found[1], found
    if asked := re.search(r'of the key ("\S+")', prompt):
        (found,) = re.finditer(rf'{asked[1]}: "(\w+)"', prompt)
        return found[1], found
    if asked := re.search(r"function `(\w+)`", prompt):
        (found,) = re.finditer(rf"def {asked[1]}\(.*\n(.+\n)+", prompt)
        return found[0], found
    verb, name = re.search(r"now says: (.+) the server named (\S+)\.", prompt).groups()
    (found,) = re.finditer(rf'Result: ({{"server_name": "{name}".*)', prompt)
    arguments = {name: json.loads(found[1])[name] for name in ("zone", "server_id")}
    return json.dumps({"name": verb.lower().replace(" ", "") + "_server", "arguments": arguments}), found


@pytest.mark.parametrize("kind", lookups.KINDS)
def test_each_question_has_one_answer_outside_the_exact_windows(kind):
    task = Lookups(Layout(thirds, 20, sink=200, recent=300), [4096, 32768], [kind], limit=37)
    for name, (length, *_) in task.problems.items():
        reply, found = solve(prompt := task.prompt(name, 1))
        assert 0.97 * length - 500 < len(prompt) / 3 + 20 <= length - task.max_tokens
        assert found.start() / 3 >= 200 and (len(prompt) - found.end()) / 3 >= 300 + 128
        forms = [reply, f"Sure, it is:\n```\n{reply.replace('    ', chr(9))}\n```", f"**{reply}**."]
        forms.append(f"{prompt.rpartition(chr(10))[2]}\n{reply}")
        assert [task.grade(name, 1, form, None).score for form in forms] == [1] * 4
        changed = re.sub(r"\d(?=\D*$)", lambda digit: str(int(digit[0]) ^ 1), reply)
        other = solve(task.prompt(name, 2))[0]
        assert [task.grade(name, 1, wrong, None).score for wrong in (changed, other, f"{other} or {reply}")] == [0] * 3


@pytest.mark.parametrize("kind", lookups.KINDS)
def test_a_prompt_fits_where_joined_entries_take_more_tokens(kind):
    """Granite's tokenizer splits a blank line only if text follows it."""

    def count(texts):
        return [len(text) // 3 + 3 * text.rstrip().count("\n") for text in texts]

    task = Lookups(Layout(count, 20), [32768], [kind], limit=1)
    assert 30000 < count([task.prompt(*task.problems, 0)])[0] + 20 <= 32768 - task.max_tokens


def test_a_call_needs_the_right_tool_in_any_syntax():
    task = Lookups(Layout(thirds), [32768], kinds=["tools"], limit=1)
    (name,) = task.problems
    call = json.loads(solve(task.prompt(name, 0))[0])
    scores = {tool: task.grade(name, 0, f"{tool}(**{call['arguments']})", None).score for tool in lookups._TOOLS}
    assert [tool for tool in scores if scores[tool]] == [call["name"]]


def test_the_default_is_a_thousand_questions_on_forty_prefixes_that_are_built_once():
    counted = []
    task = Lookups(Layout(lambda texts: counted.extend(texts) or thirds(texts)), lookups.LENGTHS[:1])
    assert collections.Counter(map(task.shared_prefix, task.problems)).most_common()[-1][1] == 25
    assert len(task.problems) == 1000
    prompts = [task.prompt(name, 0) for name in list(task.problems)[:50]]
    assert sum(map(len, counted)) < 4.4 * len(prompts[0])
    assert {kind for _, kind, *_ in Lookups(Layout(thirds), [32768], limit=4).problems.values()} == set(lookups.KINDS)


def test_prompts_are_the_same_in_every_release():
    assert Lookups(Layout(thirds), [4096]).fingerprint() == "ec39fbb5fc6022a3"


@pytest.mark.parametrize(("length", "kind", "recent"), [(512, "json", 256), (4096, "x", 256), (4096, "json", 4096)])
def test_settings_out_of_range(length, kind, recent):
    with pytest.raises(OscarError):
        Lookups(Layout(thirds, recent=recent), [length], [kind]).fingerprint()


def test_a_server_reads_each_prefix_once_and_holds_few_at_a_time(run_eval, tmp_path):
    primed, left, most, lock = [], {}, [], threading.Lock()

    def respond(_, body, __):
        prompt = prompt_of(body)
        prefix = prompt[:1000]
        with lock:
            if body["max_tokens"] == 1:
                primed.append(prefix)
                left[prefix] = 25
            else:
                left[prefix] -= 1
            most.append(sum(map(bool, left.values())))
        return completion("None." if "Python" in prefix and method == "other" else solve(prompt)[0])

    model = ("--model", "m", "--tokenizer", save_tiny_model(tmp_path / "tiny"), "--concurrency", 40, "-o", "run")
    with serving(respond) as url:
        for method in ("bf16", "other"):
            command = ("lookups", "--lengths", "10K", "--limit", 300, "--base-url", url, "--method", method, *model)
            report = run_eval(*command).report
    assert len(primed) == 2 * len(set(primed)) == 24 and max(most) <= 8
    rows = {row["kind"]: row for row in report["lookups"] if row["method"] == "other"}
    assert [(rows[kind]["score"]["mean"], rows[kind]["lost"]) for kind in ("all", "json")] == [(75, 75), (100, 0)]
    assert report["results"][1]["difference"] == rows["all"]["difference"]
    assert "| lookups 10K code | other | 0.0 ± 0.0 | -100.0 " in (tmp_path / "run" / "report.md").read_text()


def test_in_process_a_shared_prefix_gives_the_replies_of_separate_prompts(run_eval, tmp_path, monkeypatch):
    model = ("--model", save_tiny_model(tmp_path / "tiny", max_position_embeddings=2048), "--device", "cpu")
    command = ("lookups", "--kinds", "json", "--limit", 3, "--max-tokens", 4, *model, "--method", "bf16")
    fed, forward = [], Decoder._forward
    monkeypatch.setattr(Decoder, "_forward", lambda *a: fed.append(a[1].numel()) or forward(*a))
    assert run_eval(*command, "--method", "quarot", "-o", "shared").report["complete"] and sum(fed) < 2 * 2400
    monkeypatch.setattr(Lookups, "shared_prefix", lambda _, problem: problem)
    run_eval(*command, "-o", "apart")
    shared, apart = (
        {event["problem"]: event["text"] for event in events(tmp_path / run, "reply") if event["method"] == "bf16"}
        for run in ("shared", "apart")
    )
    assert shared == apart and len(shared) == 3
