"""`oscar-kv profile show | import | export`."""

import dataclasses
import json
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from oscar_kv.cli.options import GroupSizeOption, JsonOption, KeyClipOption, ValueClipOption
from oscar_kv.errors import OscarError
from oscar_kv.methods import PAPER

if TYPE_CHECKING:
    from oscar_kv.profile import Profile

_Profile = Annotated[
    str | None,
    typer.Argument(
        metavar="[PROFILE]",
        help="A profile's file, a folder with the original's two files, or 'zoo'. Without it: --model's cached one.",
    ),
]
_Model = Annotated[str | None, typer.Option(help="The model's id or folder, to check the profile against its config.")]
_Method = Annotated[str | None, typer.Option(metavar="M", help="paper or refined; needs --model.")]


def register(app: typer.Typer) -> None:
    group = typer.Typer(no_args_is_help=True, help="Inspect profiles, and convert to and from the original's files.")
    group.command("show")(show)
    group.command("import")(import_)
    group.command("export")(export)
    app.add_typer(group, name="profile")


def show(profile: _Profile = None, model: _Model = None, method: _Method = None, as_json: JsonOption = False) -> None:
    """Check a profile and print its model and recipe."""
    from oscar_kv.profile.summary import describe, summarize

    found = _find(profile, model, method)
    print(json.dumps(summarize(found), indent=2) if as_json else describe(found))


def import_(
    source: Annotated[Path, typer.Argument(help="A folder with the original's two files, or its key file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The profile's file.")],
    value_file: Annotated[Path | None, typer.Argument(help="The value file, after a key file.")] = None,
    model: Annotated[
        str | None, typer.Option(help="The model's id or folder, to record its name and geometry.")
    ] = None,
    method: _Method = None,
    group_size: GroupSizeOption = None,
    key_clip: KeyClipOption = None,
    value_clip: ValueClipOption = None,
) -> None:
    """Turn the original's two rotation files into a profile."""
    from oscar_kv.profile import ModelIdentity, load_profile
    from oscar_kv.profile.original import read_original

    if output.suffix.lower() == ".pt":  # most likely one of the inputs
        raise OscarError(f"{output} would be taken for one of the original's files. Name it .safetensors.")
    profile = load_profile(source) if value_file is None else read_original(source, value_file)
    if model is not None:
        from oscar_kv.models import load_config
        from oscar_kv.resolve import adapt_profile

        config = load_config(model)
        profile = adapt_profile(profile.with_settings(group_size=group_size), config, method=method)
        if profile.identity.fingerprint is None:
            profile = dataclasses.replace(profile, identity=ModelIdentity.from_config(config))
    _require_method(profile, method)
    profile.with_settings(group_size=group_size, key_clip=key_clip, value_clip=value_clip).save(output)
    print(output)


def export(
    output: Annotated[Path, typer.Option("--output", "-o", help="A folder for the two files.")],
    profile: _Profile = None,
    model: _Model = None,
) -> None:
    """Write a `paper` profile as the original's two files, and print the settings that its server needs."""
    from oscar_kv.profile.original import launch_settings, write_original

    found = _find(profile, model, PAPER.name if profile is None else None)
    variables, group_size = launch_settings(found)
    key, value = write_original(found, output)
    paths = {"SGLANG_OSCAR_K_ROTATION_PATH": key.absolute(), "SGLANG_OSCAR_V_ROTATION_PATH": value.absolute()}
    for name, setting in (paths | variables).items():
        print(f"{name}={shlex.quote(str(setting))}")
    print(f"# with --kv-cache-dtype int2 --kv-cache-quant-group-size {group_size}")


def _find(profile: str | None, model: str | None, method: str | None) -> "Profile":
    if model is not None:
        from oscar_kv.resolve import find_profile

        if found := find_profile(model, profile=profile, method=method):
            return found
        raise OscarError(
            f"{model} has no cached profile with the default settings. "
            f"Run `oscar-kv calibrate {model}{f' --method {method}' if method else ''}`."
        )
    if profile in (None, "zoo"):
        raise OscarError("No profile is named. Give its file or folder, or add `--model MODEL`.")
    if not os.path.exists(os.path.expanduser(str(profile))):
        raise OscarError(f"There is no file or folder {profile}. For a model's cached profile, use `--model MODEL`.")
    from oscar_kv.profile import load_profile

    _require_method(found := load_profile(str(profile)), method)
    return found


def _require_method(profile: "Profile", method: str | None) -> None:
    if method is not None and method.lower() != profile.method:
        raise OscarError(f"The method {method!r} needs the model's config. Add `--model MODEL`.")
