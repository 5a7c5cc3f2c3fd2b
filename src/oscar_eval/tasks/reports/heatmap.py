"""Needles found, by length and depth: one panel a method."""

import io
import math
from typing import Any

import matplotlib
import numpy
from matplotlib.figure import Figure

from oscar_eval.tasks.reports.text import length_label
from oscar_kv.printing import printable

_PANELS_ACROSS = 5


def heat_map(summary: dict[str, Any]) -> bytes:
    """A PNG. A cell without a graded reply is grey."""
    cells = summary["needles"]
    methods = list(dict.fromkeys(cell["method"] for cell in cells))
    lengths, depths = (sorted({cell[axis] for cell in cells}) for axis in ("length", "depth"))
    down = math.ceil(len(methods) / (_PANELS_ACROSS if len(lengths) <= 4 else 3))
    across = math.ceil(len(methods) / down)
    width, height = across * (0.3 + 0.55 * min(len(lengths), 20)) + 1.7, down * (0.8 + 0.4 * min(len(depths), 20)) + 0.9
    figure = Figure(figsize=(max(width, 5.5), max(height, 3)), dpi=120, layout="constrained")
    panels = figure.subplots(down, across, sharey=True, squeeze=False).ravel()
    colours = matplotlib.colormaps["viridis"].with_extremes(bad="0.85")
    for panel, method in zip(panels, methods, strict=False):
        grid = numpy.full((len(depths), len(lengths)), numpy.nan)
        for cell in (cell for cell in cells if cell["method"] == method):
            row, column, score = depths.index(cell["depth"]), lengths.index(cell["length"]), cell["score"]
            grid[row, column] = score
            panel.text(column, row, f"{score:.0f}", ha="center", va="center", color="black" if score > 55 else "white")
        image = panel.imshow(grid, cmap=colours, vmin=0, vmax=100, aspect="auto")
        panel.set_title(printable(method), parse_math=False)
        panel.set_xticks(range(len(lengths)), [length_label(length) for length in lengths])
        panel.set_yticks(range(len(depths)), [f"{depth}%" for depth in depths])
        panel.tick_params(length=0)
    for panel in panels[len(methods) :]:
        panel.set_axis_off()
    counts = sorted({cell["samples"] for cell in cells})
    each = f"{counts[0]}" if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
    model = printable(summary["settings"]["model"].rstrip("/").rpartition("/")[2])
    figure.suptitle(
        f"{model:.50}, n = {each} a cell{'' if summary['complete'] else ' (partial run)'}", parse_math=False
    )
    figure.supxlabel("Context length in tokens", fontsize="medium")
    figure.supylabel("Depth of the needle", fontsize="medium")
    figure.colorbar(image, ax=list(panels), label="Needles found (%)")
    figure.savefig(png := io.BytesIO(), format="png")
    return png.getvalue()
