"""The benchmarks: each turns its data into prompts, and grades answers."""

from oscar_eval.tasks.suites.base import Task
from oscar_eval.tasks.suites.gpqa import Gpqa
from oscar_eval.tasks.suites.humaneval import HumanEval
from oscar_eval.tasks.suites.livecodebench import LiveCodeBench
from oscar_eval.tasks.suites.lookups import Lookups
from oscar_eval.tasks.suites.mathematics import Aime25, Math500
from oscar_eval.tasks.suites.niah import Niah
from oscar_eval.tasks.suites.prompts import Prompts

TASKS: dict[str, type[Task]] = {
    task.name: task for task in (Gpqa, HumanEval, LiveCodeBench, Aime25, Math500, Niah, Lookups, Prompts)
}
