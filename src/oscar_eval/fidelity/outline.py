"""A report's headings, paragraphs, tables and plots in order, for the terminal and for the page alike."""

from collections.abc import Iterator

from oscar_eval.blocks import Block
from oscar_eval.fidelity import tables
from oscar_eval.fidelity.measure import Report
from oscar_eval.tasks.suites.lookups import KINDS

_LAYERS = (
    "Each layer by itself, on the exact model's activations. The error of keys is no ranking of methods: refined gives "
    "up the directions that queries ignore. An error far above calibration's means that the profile does not suit this "
    "model or text."
)
_LENGTHS = (
    "For KL, each cache packs the exact keys and values of a long text. It then continues the text, and copies planted "
    "records into tool calls."
)
_REPEATS = " The built-in text repeats as filler; the scored text is no repeat."
_RECALL = (
    "Recall counts the look-ups among look-alike entries whose answer is the top choice at every token. Their prefixes "
    "are read in chunks through the cache, so errors pile up as in a server. The loss of an answer is minus the log of "
    "its probability, and moves before recall does. A difference whose interval holds 0 may be chance."
)


def outline(report: Report, *, brief: bool) -> Iterator[Block]:
    """`brief` keeps only the worst layers and examples. A plot is given by its name in `plots.svg`."""
    yield "text", _conditions(report)
    if report.scored_tokens:
        sizes = ", ".join(f"{label} {r.bits_per_element_with_windows:.2f}" for label, r in report.labelled())
        yield "table", tables.summary(report)
        yield "text", f"Bits include scales. With the windows, at {report.context:,} tokens, they are: {sizes}."
        yield "plot", "KL against bits"
        yield "table", tables.by_text(report)
        if brief:
            yield "heading", "Layers with the largest error of attention's output (--json and --report have all)"
            for label, result in report.labelled():
                worst = sorted(result.layers, key=lambda layer: -layer.attention_error)[:4]
                yield "text", f"{label}: {', '.join(f'{one.layer} ({one.attention_error:.4f})' for one in worst)}"
        else:
            yield from (("heading", "Error of each layer"), ("text", _LAYERS), ("plot", "Layer errors"))
            yield from (("folded", (label, tables.by_layer(result))) for label, result in report.labelled())
    if report.results[0].lengths:
        yield from (("heading", "KL and recall by length"), ("text", _LENGTHS + _REPEATS * report.filler_repeats))
        yield from (("table", tables.by_length(report)), ("text", _RECALL))
        for found in report.results[0].lengths:
            if len(found.kinds) < len(KINDS):
                yield "text", f"Only these kinds of look-up fit {found.context:,} tokens: {', '.join(found.kinds)}."
        yield "plot", "KL and recall by length"
        if len(report.results) > 1:
            yield "heading", f"Each method less {report.labelled()[0][0]}, on the same tokens and questions"
            yield "table", tables.differences(report)
        if len(examples := tables.examples(report, brief=brief)) > 1:
            yield "heading", "Top tokens that changed" + " (--json and --report have more)" * brief
            yield "table", examples


def _conditions(report: Report) -> str:
    named = report.labelled()
    paths = sorted({result.attention for _, result in named})
    if len(paths) > 1:
        paths = [f"{path} for {', '.join(label for label, r in named if r.attention == path)}" for path in paths]
    scope = "Measured"
    if report.scored_tokens:
        scope = f"{report.scored_tokens:,} predictions at contexts of up to {report.context:,} tokens,"
    bare = "".join(
        f"; {label} has no exact windows, as in servers today"
        for label, result in named
        if (result.sink, result.recent) != (report.sink, report.recent)
    )
    if narrow := [label for label, result in named if result.window_bits == 8]:
        bare = f", at 8 bits for {', '.join(narrow)}{bare}"
    far = f"Far adds {report.far_offset:,} to every position. " if report.far_offset else ""
    return (
        f"{scope} against the exact cache in {report.dtype} on {report.device} (attention: {'; '.join(paths)}). "
        f"Sink {report.sink}, recent {report.recent}{bare}. {far}KL, in nats, is how far the next token's "
        "probabilities move from the exact cache's; 0 means not at all. Brackets are 95% intervals."
    )
