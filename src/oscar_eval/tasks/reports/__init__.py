"""A run's results as JSON, as Markdown, in the terminal and as a heat map. All come from one summary."""

import importlib.util
import json
from pathlib import Path
from typing import Any

from oscar_eval.tasks.reports.text import markdown
from oscar_kv.files import write_atomically


def write_reports(summary: dict[str, Any], folder: Path) -> list[Path]:
    """The heat map is left out where matplotlib is not installed."""
    has_heat_map = bool(summary["needles"] and importlib.util.find_spec("matplotlib"))
    files: dict[str, str | bytes] = {
        "report.md": markdown(summary, has_heat_map),
        "report.json": json.dumps(summary, indent=1) + "\n",
    }
    if has_heat_map:
        from oscar_eval.tasks.reports.heatmap import heat_map

        files["niah.png"] = heat_map(summary)
    for name, content in files.items():
        write_atomically(folder / name, content)
    return [folder / name for name in files]
