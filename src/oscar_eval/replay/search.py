"""Looks for the fewest bits that pass, with profiles that are calibrated on a share of the log."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from oscar_eval.replay.log import by_conversation
from oscar_eval.replay.requests import Logged
from oscar_eval.tasks.options import Options
from oscar_kv import defaults
from oscar_kv.errors import OscarError
from oscar_kv.texts.chat import Chat, render

BITS = (defaults.BITS, 2.5, 3, 3.5, 4.25)
_SHARE = 4  # one conversation in so many
_CHARACTERS = 2**22  # of calibration text, far more than is read


def split(requests: list[Logged]) -> tuple[list[Logged], list[Logged]]:
    """The last request of some conversations, to calibrate on, and all requests of the others, to judge by."""
    held = sorted(by_conversation(requests), key=lambda turns: turns[0].conversation)[::_SHARE]
    names = {turns[0].conversation for turns in held}
    return [turns[-1] for turns in held], [request for request in requests if request.conversation not in names]


def calibrate(options: Options, requests: list[Logged], bits: float, profile: Path) -> None:
    """In a process of its own, which gives the GPU back before a server starts.

    The requests are given as plain text, which calibration samples throughout. Of a chat it would read the start.
    """
    texts = [
        request.body.get("prompt") or render(None, Chat(request.body["messages"], request.body), reply=False)
        for request in requests
    ]
    documents = [text[-_CHARACTERS // len(texts) :] for text in texts if isinstance(text, str)]
    with tempfile.NamedTemporaryFile("w", dir=profile.parents[1], prefix=".", suffix=".json") as data:
        json.dump(documents, data)
        data.flush()
        flags = {"--data": data.name, "--bits": bits, "--output": profile}
        flags |= {"--dtype": options.dtype or "auto", "--device": options.device or "auto"}
        flags |= {"--revision": options.revision} if options.revision else {}
        command = [sys.executable, "-m", "oscar_kv", "calibrate", options.model]
        command += [f"{flag}={value}" for flag, value in flags.items()]
        if status := subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL).returncode:
            raise OscarError(
                f"Calibrating on the log ended with status {status}, for the cause above. Fix it, or drop --search."
            )
