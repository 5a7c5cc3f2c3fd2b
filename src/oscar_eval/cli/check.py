"""`oscar-kv check`: what the packed cache costs on a model and a text."""

import dataclasses
import json
import math
import sys
from pathlib import Path
from typing import Annotated

import typer

from oscar_eval.arguments import parse_numbers, require_packages
from oscar_eval.cli.exits import GATE_FAILED, GATE_UNDECIDED
from oscar_kv import defaults
from oscar_kv.cli import options
from oscar_kv.errors import OscarError
from oscar_kv.files import require_writable, write_atomically
from oscar_kv.methods import ALL
from oscar_kv.printing import printable


def register(app: typer.Typer) -> None:
    app.command()(check)


def check(
    model: options.ModelArgument,
    text: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE", help="Text to score; repeat for several. Default: built-in prose, code and maths."
        ),
    ] = None,
    profile: Annotated[
        list[str] | None,
        typer.Option(metavar="P", help="A profile's file, the original's folder, or 'zoo'; repeat to compare."),
    ] = None,
    method: Annotated[
        list[str] | None,
        typer.Option(metavar="M", help=f"{', '.join(ALL)}; repeat to compare."),
    ] = None,
    bits: Annotated[
        list[float] | None, typer.Option(metavar="B", help=f"{options.BITS_HELP} Repeat it for a curve.")
    ] = None,
    context: Annotated[
        str | None, typer.Option(metavar="N,N", help="Lengths in tokens, such as 4K,32K (2048). K is 1,024.")
    ] = None,
    sequences: Annotated[
        int | None,
        typer.Option(
            min=0, max=1000, metavar="N", help="The most whole sequences of each text (3 in all); 0 skips them."
        ),
    ] = None,
    questions: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=100_000,
            metavar="N",
            help="The fewest look-ups at each length. Default: four prefixes' worth, or what --max-recall-loss needs.",
        ),
    ] = None,
    far: Annotated[bool, typer.Option(help="Also measure at positions past 100,000.")] = True,
    sink: options.SinkOption = defaults.SINK,
    recent: options.RecentOption = defaults.RECENT,
    window_bits: options.WindowBitsOption = None,
    device: options.DeviceOption = "auto",
    dtype: options.DtypeOption = "auto",
    attention: options.AttentionOption = "auto",
    report: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Also write one page with plots.")] = None,
    max_kl: Annotated[
        float | None, typer.Option(min=0, metavar="X", help="Exit with status 3 if any mean KL is above X.")
    ] = None,
    max_recall_loss: Annotated[
        float | None,
        typer.Option(
            min=0,
            metavar="POINTS",
            help="Exit with status 3 if recall falls further below the exact cache's, and with 4 if that is in doubt.",
        ),
    ] = None,
    as_json: options.JsonOption = False,
) -> None:
    """Measure how far the packed cache moves a model's predictions, and what it forgets, against its 16-bit cache."""
    for flag, limit, example in (("--max-kl", max_kl, 0.05), ("--max-recall-loss", max_recall_loss, 5)):
        if limit is not None and not math.isfinite(limit):
            raise OscarError(f"{flag} must be finite. Give a number such as {example}.")
    contexts = [] if context is None else sorted(set(parse_numbers("--context", context, "2048 or 4K,32K")))
    if report is not None:
        report = require_writable(report, inputs=[*(text or ()), *map(Path, profile or ())])
        require_packages("--report", "matplotlib")

    from oscar_eval.blocks import show
    from oscar_eval.fidelity.candidates import Candidate, requests
    from oscar_eval.fidelity.gate import Outcome, gate, questions_for
    from oscar_eval.fidelity.haystack import NoRoom
    from oscar_eval.fidelity.measure import measure
    from oscar_eval.fidelity.outline import outline
    from oscar_eval.fidelity.passages import read_haystack, read_passages
    from oscar_eval.fidelity.probing import working_bytes
    from oscar_kv.attention import Windows
    from oscar_kv.engines.transformers.placement import require_attention
    from oscar_kv.models import explained, load_config, load_model, load_tokenizer
    from oscar_kv.resolve import resolve_profile

    # Whatever can be refused without the weights is refused before they load.
    windows = Windows(sink, recent, bits=16 if window_bits is None else window_bits)
    require_attention(attention)
    chosen = requests(model, profile or (), method or (), bits or ())
    config, tokenizer = load_config(model), load_tokenizer(model)
    passages, haystack, left_out = [], None, None
    if sequences != 0:
        length = contexts[0] if len(contexts) == 1 else None
        passages = read_passages(text or (), tokenizer, config, windows, context=length, count=sequences)
    if questions is None and max_recall_loss is not None:
        questions = questions_for(max_recall_loss)
    try:
        haystack = read_haystack(text or (), tokenizer, config, windows, contexts, questions or 0)
    except NoRoom as error:
        if not passages or len(contexts) > 1 or questions:  # nothing else gives what was asked
            raise
        left_out = f"Recall and KL by length are left out. {error}"
        print(left_out, file=sys.stderr)
    loaded = load_model(model, dtype=dtype, device=device, reserve=working_bytes(config, haystack) if haystack else 0)
    with explained(model):
        compared = [
            Candidate(
                resolve_profile(model, profile=source, method=name, bits=own, loaded=loaded), source, window_bits, own
            )
            for source, name, own in chosen
        ]
        found = measure(
            loaded[0], passages, compared, windows, far=far, attention=attention, haystack=haystack, tokenizer=tokenizer
        )
    found = dataclasses.replace(found, lengths_left_out=left_out)

    outcome, verdicts = gate(found, max_kl, max_recall_loss)
    if as_json:
        limits = {"max_kl": max_kl, "max_recall_loss": max_recall_loss}
        limits |= {"passed": outcome and outcome is Outcome.PASSED, "undecided": outcome is Outcome.UNDECIDED}
        print(json.dumps(dataclasses.asdict(found) | limits, indent=2))
    else:
        print(printable(found.model))
        show(outline(found, brief=True))
    if report is not None:
        from oscar_eval.fidelity.page import page

        write_atomically(report, page(found, verdicts))
        print(f"Wrote {printable(str(report))}", file=sys.stderr)
    for verdict in verdicts:
        print(verdict, file=sys.stderr)
    if outcome in (Outcome.FAILED, Outcome.UNDECIDED):
        raise typer.Exit(GATE_FAILED if outcome is Outcome.FAILED else GATE_UNDECIDED)
