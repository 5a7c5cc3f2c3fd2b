import collections
import re

import pytest

from oscar_eval.tasks.replies import final_answer, opens_thinking
from oscar_eval.tasks.suites import Gpqa, HumanEval, LiveCodeBench, Math500
from oscar_eval.tasks.suites.livecodebench import NEAR_MISS
from oscar_kv.errors import OscarError
from tests.evaluation.tasks.helpers import HUMANEVAL_ROW, encoded, gpqa_rows, lcb_row, saved


@pytest.mark.parametrize(
    ("reply", "cut_off", "starts_thinking", "answer"),
    [
        ("<think>1</think>2", False, False, "2"),
        ("1</think>2", True, True, "2"),
        ("[THINK]1[/THINK]2", False, False, "2"),
        ("<|channel|>analysis<|message|>1<|end|><|channel|>final<|message|>2", False, False, "2"),
        ("<think>1</think>2<think>3", True, False, "2"),
        ("<think>1", False, False, ""),
        ("<|channel>thought\n1<channel|>2", False, False, "2"),
        ("<|channel>thought\n1", True, False, ""),
        ("1", True, True, ""),
        ("1", True, None, ""),
        ("1", True, False, "1"),
        ("1", False, None, "1"),
    ],
)
def test_thinking_is_never_graded(reply, cut_off, starts_thinking, answer):
    assert final_answer(reply, cut_off=cut_off, starts_thinking=starts_thinking) == answer


def test_a_template_can_open_the_thinking():
    assert opens_thinking("assistant\n<think>\n")
    assert not opens_thinking("assistant\n<think>\n\n</think>\n\n")


@pytest.mark.parametrize(
    "form",
    [
        "Answer: {right}",
        "**Answer:** {right}.",
        "**Final answer**: ({right})",
        "ANSWER: $\\boxed{{\\text{{{right}}}}}$",
        "$$\\boxed{{{right}}}$$",
        "So the answer is {right}",
        "Answer: {wrong}? No.\nAnswer: {right}",
        "Answer: {right}\nWhoever says that the answer is {wrong} errs.",
        "The correct choice is $${right}$$",
        "My first answer: {wrong}. That is wrong.\n\n\\boxed{{{right}}}",
        "\\boxed{{{wrong}}}\nOn second thought, the answer is **{right}**.",
        "Answer: {wrong}\nWait, no. The correct option is \\({right}\\) because of the sign.",
        "Answer: {right}\nIf the sign were negative the answer is {wrong}.",
        "Answer: {right}\nA common incorrect answer: {wrong}",
        "Answer: {right}\nThe answer is A surprising one, and \\boxed{{C_6H_6}}.",
        "### Final Answer\n\n**Option {right}**",
        '{{"answer": "{right}"}}',
        "So option ({right}) is correct.",
        "It follows.\n\n**{right}**",
        "Answer: {right} follows from symmetry.",
        "The answer is {wrong}. Wait, no. {right} is correct.",
        "Answer: {wrong}\nWait, that is wrong.\n\n{right}",
    ],
)
def test_gpqa_finds_the_choice(tmp_path, form):
    task = Gpqa([saved(tmp_path, gpqa_rows(1))])
    for seed in range(8):
        right, wrong = (re.search(rf"(?m)^(.)\) {word}", task.prompt("rec0", seed))[1] for word in ("right", "wrong"))
        assert task.grade("rec0", seed, form.format(right=right, wrong=wrong), None).score == 1
        assert task.grade("rec0", seed, form.format(right=wrong, wrong=right), None).score == 0


def test_gpqa_rewards_no_fixed_letter_and_no_word(tmp_path):
    task = Gpqa([saved(tmp_path, gpqa_rows(400))])
    for letter in "ABCD":
        assert 70 < sum(task.grade(name, 0, f"Answer: {letter}", None).score for name in task.problems) < 130
    for reply in ("Answer: Both", "the answer is a mystery", "Answer: X", "Answer: A or B", "Answer: D-glucose"):
        assert task.grade("rec0", 0, reply, None).detail == "no choice found"


@pytest.mark.parametrize(
    ("expected", "reply", "score"),
    [
        ("\\frac{1}{2}", "So \\boxed{0.5}.", 1),
        ("\\frac{1}{2}", "First 1/2, but finally \\boxed{1/3}.", 0),
        ("$2\\sqrt{2}$", "\\boxed{\\sqrt{8}}, found in 3 steps", 1),
        ("(1, 2)", "\\boxed{(2, 1)}", 0),
        ("\\text{east}", "\\boxed{\\text{east}}", 1),
        (70.0, "\\boxed{070}", 1),
        (0, "The answer is 0.", 1),
        (0, "No idea.", 0),
        (7, "\\boxed{" * 50, 0),
        (42, "Case one gives \\boxed{17}, so the total is \\boxed{42}.", 1),
        (17, "Case one gives \\boxed{17}, so the total is \\boxed{42}.", 0),
        (42, "$\\boxed{17}$\n$\\boxed{42}$, in \\boxed{} as asked", 1),
        (42, "The final answer is $17$. I hope it is correct. No: \\boxed{42}", 1),
        (42, "\\boxed{17}. Wait, I dropped a case. The answer is 42.", 1),
        (42, "\\boxed{17}\n\n**Final answer:** $42$", 1),
        (42, "The answer is $17$. Or is it? The answer is **42**.", 1),
        (42, "First \\boxed{17}. Adding 25, the answer is 42.", 1),
        (42, "I had \\boxed{17}. Wait, it is 42.", 1),
        (17, "I had \\boxed{17}. Wait, it is 42.", 0),
        (42, "\\boxed{17}\n\nOops, I dropped a case. It's actually **42**, not 17.\n", 1),
        (42, "The answer is 17. Wait, no: 42", 1),
        ("\\frac{1}{2}", "\\boxed{2}. That is wrong, it should be $\\frac{1}{2}$.", 1),
        (17, "\\boxed{17}. Wait, check the first term. It is 12. With 5 more, that fits.", 1),
        (17, "\\boxed{17}. Wait, if the order mattered, it is 42.", 1),
        (17, "\\boxed{17}. As for the other root, it is 42.", 1),
        (42, "\\boxed{17}. Wait, the answer is 42. As for the remainder, it is 3.", 1),
        (42, "\\boxed{17} or \\boxed{42}", 0),
        ("\\frac{1}{3}", "\\boxed{\\frac{1}{3}}. In decimals the answer is 0.33.", 1),
        ("1, -2", "First \\boxed{5}. Then $x = \\boxed{-2}$ or $x = \\boxed{1}$.", 1),
        ("1, -2", "One root is \\boxed{1}, and the other is \\boxed{-2}.", 1),
        ("1, -2", "\\boxed{1}", 0),
        ("\\{1\\}", "\\boxed{2} fails, leaving \\boxed{\\{1\\}}", 1),
        (["64"], "\\boxed{64}", 1),
        ("['\\\\frac{1}{2}']", "\\boxed{0.5}", 1),
        ('["\\frac{1}{2}"]', "\\boxed{0.5}", 1),
        ("[1, 2]", "\\boxed{[1, 2]}", 1),
        ("\\(2^6\\)", "\\boxed{64}", 1),
        ("$$−3$$", "\\boxed{-3}", 1),
        (0.00001, "\\boxed{\\frac{1}{100000}}", 1),
        ("She has 9 * 2 = 18.\n#### 1,800", "\\boxed{1800}", 1),
    ],
)
def test_mathematics(tmp_path, expected, reply, score):
    task = Math500([saved(tmp_path, [{"problem": "Made up.", "answer": expected}])])
    assert task.grade("1", 0, reply, None).score == score


RIGHT = "def root(x):\n    return half(math.sqrt(x))"


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        (f"Here:\n```python\n{RIGHT}\n```\nUse it:\n```python\nroot(9)\n```\n```\n1.5\n```", 1),
        (f"```python\ndef root(x): return 0\n```\nOr rather: ```Python\r\n{RIGHT}\r\n```", 1),
        (f"```\nfrom __future__ import annotations\n{RIGHT}\nif __name__ == '__main__':\n    input()", 1),
        ("1. Code:\n   ```python\n   def root(x):\n       return x**0.5 / 2\n   ```", 1),
        ("    y = math.sqrt(x)\n    return y / 2\n", 1),
        ("```python\nreturn x**0.5 / 2\n```", 1),
        ("```python\ndef root(x): return 2\n```", 0),
        ("```python\ndef root(x): exit(0)\n```", 0),
        ("", 0),
        ("I cannot \0 do this.", 0),
    ],
)
def test_humaneval(tmp_path, sandbox, reply, score):
    assert HumanEval([saved(tmp_path, [HUMANEVAL_ROW])]).grade("Made/0", 0, reply, sandbox).score == score


ADD = "class Solution:\n    def add(self, a: List[int], b: int):\n        "


@pytest.mark.parametrize(
    ("kind", "code", "detail"),
    [
        ("stdin", "print(sum(map(int, input().split())), ' ')", ""),
        ("stdin", "def main(): print(float(sum(map(int, sys.stdin))))\nsys.stdin = input().split()\nmain()", ""),
        ("stdin", "print(3)", "test 2: wrong output"),
        ("stdin", "print(float(sum(map(int, input().split()))) + 1e-9)", "test 1: wrong output"),
        ("stdin", "print(3)\nprint(3)", "test 1: wrong output"),
        ("stdin", "print(3)\n1 / 0", "test 1: ZeroDivisionError: division by zero"),
        ("functional", ADD + "print('noise', end='')\n        return tuple(pow(x + b, 1, 100) for x in deque(a))", ""),
        ("functional", "def add(a, b): return [x + b for x in a]", ""),
        ("functional", ADD + "return [x + b + bisect.bisect_left([], x) + bisect_left([], x) for x in a]", ""),
        ("functional", ADD + "return [x + random.randint(b, b) for x in copy.deepcopy(a)]", ""),
        ("functional", ADD + "return [min(x + median([b]), maxsize) for x in json.loads(str(a))]", ""),
        ("functional", ADD + "return [2, 3]", "test 2: wrong output"),
        ("functional", ADD + "return '[2, 3]'", "test 1: wrong output"),
    ],
)
def test_livecodebench(tmp_path, sandbox, kind, code, detail):
    rows = [
        lcb_row("stdin", [("1 2", "3\r\n")], [("10 20\n", "30")]),
        lcb_row("functional", [("[1, 2]\n1", "[2,3]")], [("[]\n5", "[]")]),
    ]
    verdict = LiveCodeBench([saved(tmp_path, rows)]).grade(kind, 0, f"```python\n{code}\n```", sandbox)
    assert (verdict.score, verdict.detail) == (not detail, detail)


@pytest.mark.parametrize(
    ("kind", "code", "detail"),
    [
        ("stdin", "print(int(input()) / 7)", f"test 1: {NEAR_MISS}"),
        ("stdin", "print(2 / 7)", "test 2: wrong output"),
        ("stdin", "print(round(int(input()) / 7, 3))", "test 1: wrong output"),
        ("functional", "def add(a): return [1000000007, a / 7]", f"test 1: {NEAR_MISS}"),
        ("functional", "def add(a): return [1000000008, a / 7]", "test 1: wrong output"),
    ],
)
def test_livecodebench_keeps_the_official_verdict_and_names_a_near_miss(tmp_path, sandbox, kind, code, detail):
    rows = [
        lcb_row("stdin", [("2", "0.285714285714285714")], [("7", "1.000000000000000000")]),
        lcb_row("functional", [("2", "[1000000007,0.28571]")], []),
    ]
    verdict = LiveCodeBench([saved(tmp_path, rows)]).grade(kind, 0, f"```python\n{code}\n```", sandbox)
    assert (verdict.score, verdict.detail) == (0, detail)


@pytest.mark.parametrize(
    ("private", "cause"),
    [(encoded(collections.OrderedDict()), "more than text"), ("AAAA", "unusable"), ('[{"input": 1}]', "each needs")],
)
def test_livecodebench_refuses_tests_that_are_not_plain_data(tmp_path, private, cause):
    with pytest.raises(OscarError, match=cause):
        LiveCodeBench([saved(tmp_path, [lcb_row("stdin", [("1", "1")], [], private_test_cases=private)])])


def test_livecodebench_versions_and_dates(tmp_path):
    rows = [lcb_row("stdin", [("1", "1")], [], question_id=day, contest_date=f"2025-03-0{day}") for day in (1, 2, 3)]
    data = [saved(tmp_path, rows)]
    assert LiveCodeBench(data).files == ["test6.jsonl"]
    assert LiveCodeBench(data, version="release_v2").files == ["test.jsonl", "test2.jsonl"]
    assert LiveCodeBench(data, version="v4_v5").files == ["test4.jsonl", "test5.jsonl"]
    assert list(LiveCodeBench(data, dates="2025-03-02:").problems) == ["2", "3"]
    assert list(LiveCodeBench(data, 1, dates="2025-03-02:2025-03-03").problems) == ["2"]
    for wrong in ({"version": "v5_v4"}, {"version": "6.0"}, {"dates": "March"}, {"dates": ":2020-01-01"}):
        with pytest.raises(OscarError):
            LiveCodeBench(data, **wrong)
