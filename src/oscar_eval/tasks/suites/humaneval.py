"""HumanEval (Chen et al., 2021), asked in a chat."""

import re
import secrets
import textwrap
from typing import Any

from oscar_eval.tasks.datasets import Row
from oscar_eval.tasks.replies import extract_code
from oscar_eval.tasks.sandbox import Sandbox
from oscar_eval.tasks.suites.base import DatasetTask, Verdict


class HumanEval(DatasetTask):
    name = "humaneval"
    runs_code = True
    repository = "openai/openai_humaneval"
    files = ("openai_humaneval/test-00000-of-00001.parquet",)
    columns = (("prompt",), ("entry_point",), ("test",))
    id_columns = ("task_id", "id")

    def read(self, row: Row) -> dict[str, Any]:
        return {
            "prompt": row.text("prompt").rstrip(),
            "entry_point": row.text("entry_point").strip(),
            "test": row.text("test").strip(),
        }

    def prompt(self, problem: str, seed: int) -> str:
        return (
            "Complete this Python function. Reply with the whole function in one ```python block.\n\n"
            f"```python\n{self.problems[problem]['prompt'].strip()}\n```"
        )

    def grade(self, problem: str, seed: int, answer: str, sandbox: Sandbox | None) -> Verdict:
        assert sandbox is not None
        stub, function, test = (self.problems[problem][part] for part in ("prompt", "entry_point", "test"))
        definition = rf"(?m)^[ \t]*def {re.escape(function)}\("
        code = extract_code(answer, definition)
        # The stub stays for its imports and helpers. Code that does not define the function is taken as its body.
        code = f"    pass\n{code}" if re.search(definition, code) else textwrap.indent(code, "    ")
        done = secrets.token_hex(8)  # a program that exits early has not passed
        outcome = sandbox.run(f"{stub}\n{code}\n\n{test}\n\ncheck({function})\nprint({done!r})\n", as_script=False)
        if outcome.error or done not in outcome.output:
            return Verdict(0, outcome.error or "exited before the tests ended")
        return Verdict(1)
