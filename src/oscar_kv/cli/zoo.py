"""`oscar-kv zoo list | pull`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from oscar_kv.cli.options import JsonOption
from oscar_kv.printing import say

_Source = Annotated[
    str,
    typer.Option(
        "--from",
        metavar="SOURCE",
        help="huggingface, modelscope, either with ':OWNER/NAME' for another repository, or a folder.",
    ),
]


def register(app: typer.Typer) -> None:
    group = typer.Typer(no_args_is_help=True, help="Rotations that OSCAR's authors calibrated: the Rotation Zoo.")
    group.command("list")(list_)
    group.command("pull")(pull)
    app.add_typer(group, name="zoo")


def list_(source: _Source = "huggingface", as_json: JsonOption = False) -> None:
    """List the Zoo's models."""
    from oscar_kv.profile.zoo import list_zoo
    from oscar_kv.profile.zoo_sources import open_source

    rows = [
        {"model": e.model, "folder": e.folder, "group_size": e.group_size, "key_clip": k, "value_clip": v}
        for e in list_zoo(open_source(source))
        for k, v in [e.clips]
    ]
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    table = [["Model", "Folder", "Group", "Key clip", "Value clip"], *([*map(str, row.values())] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def pull(
    model: Annotated[str, typer.Argument(help="A model's id or name, or a folder that `zoo list` shows.")],
    source: _Source = "huggingface",
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Also write the profile here.")] = None,
) -> None:
    """Fetch a model's rotations for `--profile zoo`, and print the profile's path."""
    from oscar_kv.profile import zoo
    from oscar_kv.profile.zoo_sources import open_source

    profile, path = zoo.pull(model, open_source(source))
    if output is not None:
        profile.save(output)
    say("Use it with `--profile zoo`.")
    print(output or path)
