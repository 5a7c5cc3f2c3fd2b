import collections
import io
import math
import random
import re

import pytest

from oscar_eval import statistics
from oscar_eval.tasks.folder import Key, Result, Run
from oscar_eval.tasks.reports import paper, text, write_reports
from oscar_eval.tasks.reports.summary import summarize
from oscar_eval.tasks.runners.base import Reply
from oscar_eval.tasks.suites.base import Verdict
from oscar_eval.tasks.suites.livecodebench import NEAR_MISS

matplotlib, image = map(pytest.importorskip, ("matplotlib", "matplotlib.image"))


def made_up_run(task, scores, model="m", reply=None):
    """`scores[method][problem]` has one score a seed; None is a missing reply."""
    run = Run(None)
    run.settings = {"model": model, "engine": "transformers", "sink": 64, "recent": 256}
    for method, problems in scores.items():
        run.methods[method], run.tasks[task] = {}, {"settings": {}, "source": model, "problems": list(problems)}
        for problem, values in problems.items():
            run.seeds[task, method] = len(values)
            for seed, value in enumerate(values):
                if value is not None:
                    result = Result(reply or Reply("", False, 300, 22), Verdict(value))
                    run.results[Key(task, method, problem, seed)] = result
    return run


def test_a_score_has_its_standard_error_and_wilsons_interval():
    estimate = statistics.score([1] * 8 + [0] * 2)
    assert (estimate.mean, estimate.standard_error) == pytest.approx((0.8, math.sqrt(0.16 / 9)))
    assert (estimate.low, estimate.high) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert statistics.score([1]).standard_error is None


@pytest.mark.parametrize(("count", "gains", "losses"), [(5, 0, 0.3), (30, 0.02, 0.1), (150, 0.1, 0.15)])
def test_the_interval_of_a_difference_covers_the_truth(count, gains, losses):
    draw = random.Random(0)
    trials = [draw.choices([1, -1, 0], [gains, losses, 1 - gains - losses], k=count) for _ in range(500)]
    covered = [estimate.low <= gains - losses <= estimate.high for estimate in map(statistics.difference, trials)]
    assert (0.93 <= sum(covered) / 500 <= 0.98) or (count < 100 and sum(covered) / 500 > 0.98)


def test_a_few_ties_do_not_prove_equality():
    estimate = statistics.difference([0] * 8)
    assert estimate.mean == 0 and estimate.high == -estimate.low == pytest.approx(1.96 * math.sqrt(2) / 10, abs=1e-4)


def test_seeds_of_a_problem_are_one_sample_and_differences_are_paired():
    scores = {"paper": {"a": [1, 0], "b": [0, 0], "c": [None, None]}, "bf16": {"a": [1, 1], "b": [0, 0], "c": [1, 1]}}
    base, other = summarize(made_up_run("aime25", scores))["results"]
    assert (base["score"]["mean"], base["score"]["standard_error"]) == pytest.approx((200 / 3, 100 / 3))
    assert (other["score"]["mean"], other["difference"]["mean"], other["pairs"]) == (25, -25, 4)
    assert other["score_by_seed"] == {"0": 50, "1": 0} and base["difference"] is None


@pytest.mark.parametrize(
    ("reply", "note"),
    [
        (Reply("", False, 300, 21), "does not test the cache"),
        (Reply("", False, 300, 22), None),
        (Reply("", False), "no token counts"),
        (Reply("", True, 300, 99), "100% (paper) of the replies were cut off"),
    ],
)
def test_notes(reply, note):
    notes = summarize(made_up_run("aime25", {"paper": {"a": [1]}}, reply=reply))["notes"]
    assert [note in line for line in notes] == [True] * bool(note)


@pytest.mark.parametrize("model", ["Qwen/Qwen3-4B-Thinking-2507", "Qwen/Qwen3-8B", "/models/qwen3-32b/", "GLM-4.7-FP8"])
def test_the_papers_cells_agree_with_its_means(model):
    for method in ("bf16", "paper"):
        mean = sum(paper.published(model, method, task) for task in paper.PROBLEMS) / 5
        slip = 0.21 if (model, method) == ("Qwen/Qwen3-8B", "paper") else 0  # as published
        assert mean - slip == pytest.approx(paper.published(model, method, "mean"), abs=0.011)
    assert (
        paper.published(model, "refined", "gpqa") is None and paper.published(model + "-Base", "bf16", "gpqa") is None
    )


def test_other_windows_are_not_comparable_with_the_paper():
    run = made_up_run("aime25", {"paper": {"a": [1]}}, model="Qwen/Qwen3-8B")
    run.settings["recent"] = 4096
    sampling = {"temperature": 1.0, "top_p": 0.95, "top_k": 40, "max_tokens": 32768}
    run.tasks["aime25"]["settings"] = sampling | {"problem_count": 30}
    assert any(note.endswith("as this run has recent 4096 for 256.") for note in summarize(run)["notes"])


def test_livecodebench_reports_near_misses_and_the_papers_other_size():
    run = made_up_run("livecodebench", {"bf16": {"a": [0], "b": [0]}}, model="Qwen/Qwen3-8B")
    run.tasks["livecodebench"] |= {"settings": collections.defaultdict(int, problem_count=175)}
    assert summarize(run)["results"][0]["near_misses"] is None  # its grader did not look for them
    run.tasks["livecodebench"]["grader"] = 2
    run.results[Key("livecodebench", "bf16", "a", 0)].verdict = Verdict(0, f"test 1: {NEAR_MISS}")
    summary = summarize(run)
    notes = " ".join(summary["notes"])
    assert (summary["results"][0]["near_misses"], summary["results"][0]["score"]["mean"]) == (1, 0)
    assert "1 (bf16). They count as wrong" in notes and "fit 171 problems, where v6 has 175" in notes


def test_the_papers_livecodebench_scores_fit_its_count():
    def fit(count):
        seeds = {"Qwen3-4B-Thinking-2507": 5, "Qwen3-8B": 5, "Qwen3-32B": 5, "GLM-4.7-FP8": 3}
        cells = [
            (paper.published(m, way, "livecodebench"), count * seeds[m]) for m in seeds for way in ("bf16", "paper")
        ]
        return sum(abs(100 * round(score * total / 100) / total - score) < 0.006 for score, total in cells)

    assert (fit(paper.PROBLEMS["livecodebench"]), fit(175)) == (8, 0)


def test_names_stay_text_and_the_heat_map_shows_the_scores(tmp_path, capsys):
    name = "<b>[red]a|b\x1b[2J:smile:$\\frac$"
    scores = {"bf16": {"2048/0/single": [1, 1], "4096/50/single": [1, 0], "4096/0/single": [None, None]}}
    summary = summarize(made_up_run("niah", scores, name))
    assert summary["results"][0]["score"]["standard_error"] == 25  # four haystacks, not two problems
    text.show(summary)
    assert "<b>[red]a|b\\x1b[2J:smile:" in capsys.readouterr().out
    markdown, _, picture = (path.read_bytes() for path in write_reports(summary, tmp_path))
    assert b"\\<b\\>\\[red\\]a\\|b" in markdown and b"\x1b" not in markdown and b"PARTIAL" in markdown
    assert b"| niah | bf16 | 100.0 (n=2) | 50.0 (n=2) |" in markdown
    pixels = image.imread(io.BytesIO(picture))
    for colour in (*matplotlib.colormaps["viridis"]([0.5, 1.0]), (0.85, 0.85, 0.85, 1)):
        assert (abs(pixels - colour).max(-1) < 0.01).mean() > 0.03


def test_a_full_size_row_fits_a_terminal(capsys, monkeypatch):
    draw = random.Random(0)
    scores = {m: {str(n): draw.choices([0, 1], k=5) for n in range(500)} for m in ("turboquant", "paper", "bf16")}
    run = made_up_run("livecodebench", scores, "Qwen/Qwen3-8B")
    run.tasks["livecodebench"]["settings"] = collections.defaultdict(int)
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("COLUMNS", "80")
    text.show(summarize(run))
    assert re.search(r"paper +[\d.]+ ± [\d.]+ +\S+ \[\S+, \S+\] +2500/2500 +0% +0% +46.32", capsys.readouterr().out)


@pytest.mark.parametrize(("prefixes", "spread"), [(10, 0), (10, 0.15), (2, 0.15), (1, 0.15)])
def test_clustered_intervals_cover_the_truth(prefixes, spread):
    """Four kinds of unequal difficulty. Each prefix is easier or harder than its kind, and loses more or less."""
    draw, covered = random.Random(0), collections.Counter()

    def cluster(mean, values):
        chance = mean + draw.choice((-spread, spread))
        return [values[draw.random() < chance] for _ in range(25)]

    for _ in range(300):
        for estimator, values, truth in ((statistics.score, (0, 1), 0.25), (statistics.difference, (0, -1), -0.25)):
            strata = [[cluster(mean, values) for _ in range(prefixes)] for mean in (0.15, 0.2, 0.3, 0.35)]
            plain = estimator([sample for stratum in strata for group in stratum for sample in group])
            for name, estimate in ((estimator, statistics.clustered(estimator, strata)), ("plain", plain)):
                covered[name] += (estimate.low <= truth <= estimate.high) / 300
    for estimator in (statistics.score, statistics.difference):
        assert 0.92 <= covered[estimator] <= (0.985 if prefixes == 10 else 1.001)
    assert (covered["plain"] / 2 < 0.8) == bool(spread)


def test_fp8_has_no_exact_windows():
    summary = summarize(made_up_run("aime25", {"fp8": {"a": [1]}}, reply=Reply("", False, 10, 10)))
    assert summary["results"][0]["inside_windows"] == 0 and not summary["notes"]


def test_speed_counts_overlapping_replies_once_and_leaves_out_a_pause():
    run = made_up_run("aime25", {"bf16": {name: [1] for name in "abcd"}})
    for name, span in zip("abc", [(100, 110), (101, 104), (900, 905)], strict=True):  # d is from a run without times
        run.results[Key("aime25", "bf16", name, 0)].reply = Reply("", False, 5, 50, None, *span)
    summary = summarize(run)
    assert [(row["task"], row["replies"], row["seconds"], row["tokens_per_second"]) for row in summary["speed"]] == [
        ("aime25", 3, 15, 10),
        ("all", 3, 15, 10),
    ]
    assert "| aime25 | bf16 | 3 | 150 | 15.0 | 10 |" in text.markdown(summary, False)
