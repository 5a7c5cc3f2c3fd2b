"""GPQA-Diamond (Rein et al., 2023). Its authors forbid publishing the questions, so no report or message has any."""

from typing import Any

from oscar_eval.tasks.datasets import Row
from oscar_eval.tasks.finals import final_choice
from oscar_eval.tasks.sandbox import Sandbox
from oscar_eval.tasks.suites.base import DatasetTask, Verdict, digest

_LETTERS = "ABCD"
_CHOICE_COLUMNS = ("Correct Answer", "Incorrect Answer 1", "Incorrect Answer 2", "Incorrect Answer 3")


class Gpqa(DatasetTask):
    name = "gpqa"
    repository = "Idavidrein/gpqa"
    files = ("gpqa_diamond.csv",)
    columns = tuple((name,) for name in ("Question", *_CHOICE_COLUMNS))
    id_columns = ("Record ID", "id")
    grader = 3

    def read(self, row: Row) -> dict[str, Any]:
        return {"question": row.text("Question").strip(), "choices": [row.text(c).strip() for c in _CHOICE_COLUMNS]}

    def prompt(self, problem: str, seed: int) -> str:
        question, choices = self.problems[problem]["question"], self.problems[problem]["choices"]
        listed = "\n".join(f"{letter}) {choices[i]}" for letter, i in zip(_LETTERS, _order(problem, seed), strict=True))
        return (
            f"{question}\n\n{listed}\n\nWork out which one choice is right, step by step. "
            "End your reply with a line of the form 'Answer: X', where X is A, B, C or D."
        )

    def grade(self, problem: str, seed: int, answer: str, sandbox: Sandbox | None) -> Verdict:
        if letter := final_choice(answer, _LETTERS):
            return Verdict(float(_order(problem, seed)[_LETTERS.index(letter)] == 0))
        return Verdict(0, "no choice found")


def _order(problem: str, seed: int) -> list[int]:
    """Each seed has its own order of the choices, and every method sees the same."""
    return sorted(range(len(_LETTERS)), key=lambda choice: digest(problem, seed, choice))
