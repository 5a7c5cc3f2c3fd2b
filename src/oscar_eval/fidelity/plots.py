"""A report's plots."""

import io
import itertools
import warnings

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from oscar_eval.fidelity.measure import Report
from oscar_kv.printing import printable

# Names are the user's text and never formulas. A fixed salt makes the same report give the same file.
_STYLE = {"text.parse_math": False, "svg.hashsalt": "oscar-kv", "axes.spines.top": False, "axes.spines.right": False}
_FLOOR = 1e-6  # of the logarithmic axes
_LAYER_PLOTS = {"key_error": "Keys", "value_error": "Values", "attention_error": "Attention output"}


def svg(name: str, report: Report) -> bytes:
    plots = {"KL against bits": _kl_against_bits, "KL and recall by length": _by_length, "Layer errors": _by_layer}
    # The warnings are about letters of a name that the font lacks.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
        figure, image = Figure(figsize=(9, 4), layout="constrained"), io.BytesIO()
        plots[name](figure, report)
        figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None, "Format": None, "Type": None})
    return image.getvalue()


def _kl_against_bits(figure: Figure, report: Report) -> None:
    """A method's profiles share a colour and a line, and differ in shape."""
    axes, named = figure.subplots(), report.labelled()
    for index, method in enumerate(dict.fromkeys(result.method for result in report.results)):
        own = [(result.bits_per_element, result, name) for name, result in named if result.method == method]
        own.sort(key=lambda point: point[0])
        colour, line = f"C{index}", []
        for (bits, result, name), shape in zip(own, itertools.cycle("os^vP*X<>"), strict=False):
            assert result.near is not None
            line.append((bits, max(result.near.kl, _FLOOR)))
            axes.plot(*line[-1], shape, color=colour, label=name)
            low, high = (max(end, _FLOOR) for end in result.near.kl_interval)
            axes.vlines(bits, low, high, color=colour)
            if result.far:
                axes.plot(bits, max(result.far.kl, _FLOOR), shape, color=colour, markersize=11, fillstyle="none")
        axes.plot(*zip(*line, strict=True), color=colour)
    axes.set(xlabel="Bits an element of packed history", title=printable(report.model))
    axes.set_ylabel("Mean KL, nats (filled near, hollow far)" if report.far_offset else "Mean KL, nats")
    _logarithmic(axes, 1, 2, 5)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)


def _by_length(figure: Figure, report: Report) -> None:
    text, calls, recall = figure.subplots(1, 3)
    lengths = report.results[0].lengths
    ticks = [f"{found.context:,}" for found in lengths]
    for result in report.results:
        text.plot(ticks, [max(found.text_kl.value, _FLOOR) for found in result.lengths], "o-")
        calls.plot(ticks, [max(found.tool_call_kl.value, _FLOOR) for found in result.lengths], "o-")
        recall.plot(ticks, [100 * found.recalled / found.facts for found in result.lengths], "o-")
    recall.plot(ticks, [100 * found.exact_recalled / found.facts for found in lengths], "kx:")
    for axes, title in ((text, "Text KL, nats"), (calls, "Tool-call KL, nats"), (recall, "Recall, %")):
        axes.set(xlabel="Context, tokens", title=title)
        axes.tick_params("x", labelrotation=45 if len(ticks) > 3 else 0)
    _logarithmic(text, 1, 2, 5)
    _logarithmic(calls, 1, 2, 5)
    recall.set_ylim(-3, 103)
    recall.grid(alpha=0.25)
    labels = [*(label for label, _ in report.labelled()), "exact"]
    figure.legend(recall.lines, labels, loc="outside lower center", ncols=5, frameon=False)


def _by_layer(figure: Figure, report: Report) -> None:
    for axes, (field, title) in zip(figure.subplots(1, 3, sharey=True), _LAYER_PLOTS.items(), strict=True):
        for result in report.results:
            errors = [max(getattr(layer, field), _FLOOR) for layer in result.layers]
            axes.plot([layer.layer for layer in result.layers], errors, ".-", linewidth=1)
        axes.set(xlabel="Layer", title=title)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        _logarithmic(axes, 1)
    figure.axes[0].set_ylabel("Relative squared error")
    labels = [label for label, _ in report.labelled()]
    figure.legend(figure.axes[0].lines, labels, loc="outside lower center", ncols=4, frameon=False)


def _logarithmic(axes: Axes, *ticks: int) -> None:
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(LogLocator(subs=ticks, numticks=20))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.25)
