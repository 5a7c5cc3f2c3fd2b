"""MATH-500 (Hendrycks et al., 2021; the subset of Lightman et al., 2023) and AIME 2025, graded by math-verify."""

from typing import Any

from oscar_eval.tasks.datasets import Row
from oscar_eval.tasks.expected import expected_answers, expressions
from oscar_eval.tasks.suites.base import MatchedTask
from oscar_kv.errors import OscarError

_PROBLEM, _ANSWER = ("problem", "question"), ("answer", "expected_answer", "final_answer")


class Mathematics(MatchedTask):
    files = ("test.jsonl",)
    columns = (_PROBLEM, _ANSWER)
    id_columns = ("unique_id", "id")
    grader = 4

    def read(self, row: Row) -> dict[str, Any]:
        problem = row.text(*_PROBLEM).strip()
        answer = str(listed) if isinstance(listed := row.get(*_ANSWER), list) else row.text(*_ANSWER)
        return {"problem": problem, "answer": answer.strip().removeprefix("$").removesuffix("$")}

    def read_answers(self, problem: str, row: Row) -> None:
        answers = expected_answers(row, *_ANSWER)
        if len(answers) > 1:
            raise OscarError(
                f"{row.where} lists {len(answers)} answers, which may be parts or alternatives. "
                'Write parts as one text, like "1, 2"; the task prompts takes alternatives.'
            )
        self.expected[problem] = "math", expressions(answers[0], row)

    def prompt(self, problem: str, seed: int) -> str:
        return (
            f"{self.problems[problem]['problem']}\n\nSolve this step by step, and put the final answer in \\boxed{{}}."
        )


class Math500(Mathematics):
    name = "math500"
    repository = "HuggingFaceH4/MATH-500"


class Aime25(Mathematics):
    name = "aime25"
    repository = "math-ai/aime25"
