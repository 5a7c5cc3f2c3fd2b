"""Arguments and options that several commands share. Use them as annotations: `profile: ProfileOption = None`."""

from typing import Annotated

import typer

from oscar_kv.defaults import BITS, GROUP_SIZE, KEY_CLIP, LEAST_BITS, METHOD, MOST_BITS, VALUE_CLIP
from oscar_kv.methods import BASELINES, CALIBRATED

ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face model id, or a model's folder.")]

ProfileOption = Annotated[
    str | None,
    typer.Option(
        "--profile",
        metavar="P",
        help="A profile's file, a folder with the original's two rotation files, or 'zoo'. "
        "Without it: the model's cached profile, calibrated on first use.",
    ),
]
MethodOption = Annotated[
    str | None,
    typer.Option(
        "--method",
        metavar="M",
        help=f"{' or '.join(CALIBRATED)}; or a baseline: {', '.join(BASELINES)}. "
        f"Default: that of --profile, or else {METHOD}.",
    ),
]
BITS_HELP = f"Bits an element of a profile that is calibrated on first use: {LEAST_BITS} to {MOST_BITS} ({BITS})."
BitsOption = Annotated[float | None, typer.Option("--bits", metavar="B", help=BITS_HELP)]
GroupSizeOption = Annotated[
    int | None, typer.Option("--group-size", help=f"Channels that share a scale: 32, 64 or 128 ({GROUP_SIZE}).")
]
KeyClipOption = Annotated[
    float | None, typer.Option("--key-clip", help=f"For paper: the quantile at which keys are clipped ({KEY_CLIP}).")
]
ValueClipOption = Annotated[
    float | None,
    typer.Option("--value-clip", help=f"For paper: the quantile at which values are clipped ({VALUE_CLIP})."),
]
SinkOption = Annotated[int, typer.Option("--sink", min=0, help="First tokens that are also kept exact.")]
RecentOption = Annotated[int, typer.Option("--recent", min=0, help="Last tokens that are also kept exact.")]
WindowBitsOption = Annotated[
    int | None,
    typer.Option("--window-bits", metavar="N", help="Of those tokens: 8 or 16. Default: a server's, 8 for refined."),
]
DeviceOption = Annotated[str, typer.Option(help="auto, cpu, or a GPU such as cuda:0.")]
DtypeOption = Annotated[str, typer.Option(help="auto, bfloat16, float16 or float32.")]
AttentionOption = Annotated[str, typer.Option(help="auto, fused (NVIDIA GPUs) or torch (any device).")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
