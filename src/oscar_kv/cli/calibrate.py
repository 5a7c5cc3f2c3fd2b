"""`oscar-kv calibrate`: fit a profile to a model."""

import dataclasses
import json
import os
import time
from pathlib import Path
from typing import Annotated

import typer

from oscar_kv import defaults
from oscar_kv.cli import options
from oscar_kv.errors import OscarError
from oscar_kv.files import require_writable
from oscar_kv.methods import CALIBRATED
from oscar_kv.printing import printable, say


def register(app: typer.Typer) -> None:
    app.command()(calibrate)


def calibrate(
    model: options.ModelArgument,
    revision: Annotated[
        str | None, typer.Option(metavar="REV", help="A branch, tag or commit on the Hub. Default: main.")
    ] = None,
    data: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Text, JSON, JSON Lines, CSV or a folder. Default: built in.")
    ] = None,
    from_dump: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The original's activation dumps, in place of running the model.")
    ] = None,
    method: Annotated[str, typer.Option(metavar="M", help=f"{' or '.join(CALIBRATED)}.")] = defaults.METHOD,
    tokens: Annotated[
        int | None, typer.Option(metavar="N", help=f"The most tokens to read ({defaults.TOKENS:,}).")
    ] = None,
    bits: Annotated[
        float | None,
        typer.Option(
            metavar="B",
            help=f"Bits an element, scales included, spent where they help most ({defaults.BITS} for refined).",
        ),
    ] = None,
    group_size: options.GroupSizeOption = None,
    key_clip: options.KeyClipOption = None,
    value_clip: options.ValueClipOption = None,
    fit_clips: Annotated[bool, typer.Option("--fit-clips", help="For paper: choose each layer's clips.")] = False,
    seed: Annotated[int, typer.Option(help="Decides which parts of the text are read.")] = 0,
    device: options.DeviceOption = "auto",
    dtype: options.DtypeOption = "auto",
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Default: the cache, where the other commands look."),
    ] = None,
    as_json: options.JsonOption = False,
) -> None:
    """Fit a profile to a model, in one file."""
    if from_dump is not None and (data is not None or tokens is not None):
        raise OscarError("A dump is read whole, in place of text. Leave out --data and --tokens, or --from-dump.")
    if revision is not None and (not revision or os.path.isdir(model)):  # transformers would ignore it
        raise OscarError("--revision takes a branch, tag or commit of a model on the Hub. Give both, or leave it out.")

    from oscar_kv.calibration import run
    from oscar_kv.calibration.settings import Settings
    from oscar_kv.models import explained, load_config, load_model, load_tokenizer
    from oscar_kv.profile.file import PROFILE_FILE
    from oscar_kv.profile.summary import width_shares
    from oscar_kv.resolve import ProfileRequest, keep_if_custom
    from oscar_kv.texts.documents import read_texts

    # Whatever can be refused without the weights is refused before they load.
    wanted = defaults.TOKENS if tokens is None else tokens
    size = defaults.GROUP_SIZE if group_size is None else group_size
    settings = Settings(method.lower(), wanted, size, bits, key_clip, value_clip, fit_clips, seed)
    texts = None if data is None else read_texts(data)
    if output is not None:
        output = require_writable(output, inputs=[data])
        PROFILE_FILE.require_replaceable(output)
    config = load_config(model, revision)
    run.code_bits(config, settings)
    request = ProfileRequest(
        model, method=method, group_size=group_size, key_clip=key_clip, value_clip=value_clip, revision=revision
    )
    path = output or request.cache_entry(config).path
    if output is None:
        require_writable(path, inputs=[], fix="Set OSCAR_KV_CACHE to a writable folder, or give -o FILE")
    with explained(model):
        if from_dump is not None:
            started = time.perf_counter()
            profile = run.calibrate_dumps(from_dump, config, settings)
        else:
            if (found := run.CalibrationText(config, load_tokenizer(model, revision), texts, settings).tokens) < wanted:
                say(f"The text has only {found:,} of the {wanted:,} tokens asked for.")
            loaded = load_model(model, dtype=dtype, device=device, revision=revision)
            started = time.perf_counter()
            profile = run.calibrate(*loaded, texts, **dataclasses.asdict(settings))
    seconds = time.perf_counter() - started
    if output is None:
        keep_if_custom(path)
    profile.save(path)

    count = profile.origin["tokens"]
    if as_json:
        figures = {"method": profile.method, "bits_per_element": profile.bits_per_element, "tokens": count}
        print(json.dumps({"model": model, "path": str(path), **figures, "seconds": seconds}, indent=2))
        return
    print(f"Fitted {profile.method} to {count:,} tokens in {seconds:.0f} s.")
    print(
        f"Packed history takes {profile.bits_per_element:.3f} bits an element: keys and values {width_shares(profile)}."
    )
    finders = "servers with this --revision" if revision else "the other commands"
    print(f"Saved {printable(str(path))}" + ("" if output else f", where {finders} find it without --profile."))
