"""A picture of benchmark rows."""

import io
from pathlib import Path
from typing import Any

from oscar_kv.files import write_atomically


def save(rows: list[dict[str, Any]], title: str, path: Path) -> None:
    """Speed against BF16, and beside it the achieved bandwidth where the rows have one."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.3 + 0.32 * len(rows)), layout="constrained")
    baseline = "the stock cache" if "stock_microseconds" in rows[0] else "BF16"
    panels = [("speedup", f"Times {baseline}'s speed", "%.2f×", 1.0, baseline)]
    if "gb_per_second" in rows[0]:
        panels.append(("gb_per_second", "GB/s read", "%.0f", rows[0]["ceiling_gb_per_second"], "measured ceiling"))
    names = [row["case"] for row in rows]
    for axes, (key, label, style, mark, meaning) in zip(
        figure.subplots(1, len(panels), sharey=True, squeeze=False)[0], panels, strict=True
    ):
        bars = axes.barh(names, [row[key] for row in rows], color="#2a6fb0")
        axes.bar_label(bars, fmt=style, padding=4, fontsize=9, bbox={"color": "white", "pad": 0})
        axes.margins(x=0.12)
        axes.axvline(mark, color="#c0452c", linestyle="--", zorder=0)
        axes.set(xlabel=f"{label} (dashed: {meaning})", ylim=(len(rows) - 0.4, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"{title}, {rows[0]['card']}")
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix.lower()[1:], dpi=110)
    write_atomically(path, picture.getvalue(), shared=True)
