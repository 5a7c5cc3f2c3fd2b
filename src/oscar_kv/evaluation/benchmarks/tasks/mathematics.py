"""MATH-500 (Hendrycks et al., 2021; the subset of Lightman et al., 2023) and AIME 2025, graded by math-verify."""

import logging
from typing import Any

from oscar_kv.evaluation.benchmarks.datasets import Row
from oscar_kv.evaluation.benchmarks.sandbox import Sandbox
from oscar_kv.evaluation.benchmarks.tasks.base import DatasetTask, Verdict

_GRADED_CHARACTERS = 20_000  # the answer is at the end, and math-verify's patterns are slow on a long degenerate reply


class Mathematics(DatasetTask):
    files = ("test.jsonl",)
    id_columns = ("unique_id", "id")

    def read(self, row: Row) -> dict[str, Any]:
        return {
            "problem": row.text("problem", "question").strip(),
            "answer": row.text("answer", "expected_answer", "final_answer").strip().removeprefix("$").removesuffix("$"),
        }

    def prompt(self, problem: str, seed: int) -> str:
        return (
            f"{self.problems[problem]['problem']}\n\nSolve this step by step, and put the final answer in \\boxed{{}}."
        )

    def grade(self, problem: str, seed: int, answer: str, sandbox: Sandbox | None) -> Verdict:
        """On the main thread only: math-verify times out by SIGALRM."""
        from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify

        logging.getLogger("math_verify").setLevel(logging.ERROR)  # on a timeout it would print the whole reply
        patterns = [LatexExtractionConfig(boxed_match_priority=0), ExprExtractionConfig()]
        if not (given := parse(answer[-_GRADED_CHARACTERS:], patterns)):
            return Verdict(0, "no answer found")
        return Verdict(float(verify(parse(f"\\boxed{{{self.problems[problem]['answer']}}}", patterns), given)))


class Math500(Mathematics):
    name = "math500"
    repository = "HuggingFaceH4/MATH-500"


class Aime25(Mathematics):
    name = "aime25"
    repository = "math-ai/aime25"
