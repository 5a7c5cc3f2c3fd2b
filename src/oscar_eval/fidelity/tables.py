"""A report's words and tables as plain strings, for the terminal and for the page alike."""

from pathlib import PurePath

from oscar_eval.fidelity.figures import Interval
from oscar_eval.fidelity.measure import Report, Result
from oscar_kv.printing import printable

Table = list[list[str]]  # the first row is the header


def labels(report: Report) -> list[str]:
    """Each result's method, and its file where that tells two apart."""
    methods = [result.method for result in report.results]
    names = [PurePath(result.profile or "cached").name.removesuffix(".safetensors") for result in report.results]
    if len(set(zip(methods, names, strict=True))) < len(names):
        names = [result.profile or "cached" for result in report.results]
    return [
        printable(method if methods.count(method) == 1 else f"{method} ({name})")
        for method, name in zip(methods, names, strict=True)
    ]


def conditions(report: Report) -> str:
    named = list(zip(labels(report), report.results, strict=True))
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
    far = f"Far adds {report.far_offset:,} to every position. " if report.far_offset else ""
    return (
        f"{scope} against the exact cache in {report.dtype} on {report.device} (attention: {'; '.join(paths)}). "
        f"Sink {report.sink}, recent {report.recent}{bare}. {far}KL is in nats. Brackets are 95% intervals."
    )


def summary(report: Report) -> Table:
    """Each cell's second line is its interval; that of the perplexity is for its change."""

    def span(interval: Interval, form: str, less: float = 0) -> str:
        return f"[{interval[0] - less:{form}}, {interval[1] - less:{form}}]"

    table = [["Method", "", "Mean KL", "99th percentile", "Same top token", "Perplexity"]]
    for label, result in zip(labels(report), report.results, strict=True):
        for where, found in result.distances.items():
            change = f"{found.perplexity_ratio - 1:+.1%}\n{span(found.perplexity_ratio_interval, '+.1%', 1)}"
            table.append(
                [
                    f"{label}\n{result.bits_per_element:.3f} bits" if where == "near" else "",
                    where,
                    f"{found.kl:.4f}\n{span(found.kl_interval, '.4f')}",
                    f"{found.kl_p99:.3f}\n{span(found.kl_p99_interval, '.3f')}",
                    f"{found.top_token_agreement:.1%}\n{span(found.top_token_agreement_interval, '.1%')}",
                    f"{found.perplexity:.2f}, {change}",
                ]
            )
    return table


def by_text(report: Report) -> Table:
    texts = list(report.results[0].distances["near"].kl_by_text)
    table = [["KL near / far" if report.far_offset else "KL", *map(printable, texts)]]
    for label, result in zip(labels(report), report.results, strict=True):
        cells = (" / ".join(f"{found.kl_by_text[text]:.4f}" for found in result.distances.values()) for text in texts)
        table.append([label, *cells])
    return table


def by_layer(result: Result) -> Table:
    def cell(error: float, calibrated: float | None) -> str:
        return f"{error:.4f}" + ("" if calibrated is None else f" ({calibrated:.4f})")

    return [["Layer", "Bits", "Keys (in calibration)", "Values (in calibration)", "Attention output"]] + [
        [
            str(layer.layer),
            f"{layer.key_bits:g}, {layer.value_bits:g}",
            cell(layer.key_error, layer.calibrated_key_error),
            cell(layer.value_error, layer.calibrated_value_error),
            f"{layer.attention_error:.4f}",
        ]
        for layer in result.layers
    ]
