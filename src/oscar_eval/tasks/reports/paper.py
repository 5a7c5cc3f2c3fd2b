"""The scores that OSCAR's authors published (arXiv 2605.17757). None of them was measured by this project."""

from typing import Any

MEAN = "mean"
# The paper gives no count for LiveCodeBench. Its eight scores there are whole numbers of replies only out of 171.
PROBLEMS = {"gpqa": 198, "humaneval": 164, "livecodebench": 171, "aime25": 30, "math500": 500}
UNKNOWN_SUBSET = (
    "livecodebench: the paper's scores fit 171 problems, where v6 has 175. Which ones it used is not known, "
    "so its figures for this task and for the mean are only a guide."
)
_SAMPLING = {"temperature": 1.0, "top_p": 0.95, "top_k": 40, "max_tokens": 32768}
_MODELS = ("qwen3-4b-thinking-2507", "qwen3-8b", "qwen3-32b", "glm-4.7-fp8")
# By method and task, in the order of `_MODELS`.
_SCORES = {
    ("bf16", "gpqa"): (67.27, 56.67, 58.49, 73.23),
    ("bf16", "humaneval"): (94.05, 85.95, 91.19, 91.46),
    ("bf16", "livecodebench"): (48.66, 49.01, 59.06, 49.12),
    ("bf16", "aime25"): (74.67, 70.00, 68.67, 80.00),
    ("bf16", "math500"): (93.55, 92.59, 93.55, 95.66),
    ("bf16", MEAN): (75.64, 70.84, 74.19, 77.89),
    ("paper", "gpqa"): (64.95, 55.05, 60.40, 73.57),
    ("paper", "humaneval"): (92.24, 87.88, 90.12, 91.06),
    ("paper", "livecodebench"): (45.38, 46.32, 53.57, 52.63),
    ("paper", "aime25"): (64.00, 66.67, 74.00, 78.89),
    ("paper", "math500"): (92.75, 92.22, 92.75, 94.66),
    ("paper", MEAN): (71.86, 69.42, 74.17, 78.16),
    ("saw-int4", MEAN): (73.11, 69.97, 74.43, 77.95),
    ("turboquant", MEAN): (31.74, 56.88, 71.99, 78.15),
    ("quarot", MEAN): (1.40, 10.14, 7.90, 75.14),
    ("naive", MEAN): (0.00, 0.00, 0.00, 60.49),
}


def published(model: str, method: str, task: str) -> float | None:
    name = model.rstrip("/").rpartition("/")[2].lower()
    return dict(zip(_MODELS, _SCORES.get((method, task), ()), strict=False)).get(name)


def departures(task: str, settings: dict[str, Any]) -> list[str]:
    """Where the settings of a task and its run differ from the paper's."""
    theirs = _SAMPLING | {"problem_count": PROBLEMS[task], "sink": 64, "recent": 256}
    return [f"{name} {settings[name]} for {value}" for name, value in theirs.items() if settings[name] != value]
