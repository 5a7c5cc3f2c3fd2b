"""Checks of a command line that `check`, `eval` and `bench` share."""

import importlib.util
import re

from oscar_kv.errors import OscarError


def parse_numbers(flag: str, given: str, example: str, least: int = 1) -> list[int]:
    """Whole numbers between commas. K multiplies one by 1,024, and a percent sign is ignored."""
    found = [re.fullmatch(r"([0-9]{1,9})(?:(K)|%)?", item.strip().upper()) for item in given.split(",")]
    numbers = [int(match[1]) * (1024 if match[2] else 1) for match in found if match]
    if not all(found) or min(numbers) < least:
        raise OscarError(f"{flag} {given!r} is no list of whole numbers from {least} up. Write it like {example}.")
    return numbers


def require_packages(purpose: str, *modules: str, otherwise: str = "") -> None:
    """Refuse if any of these optional modules is missing. `otherwise` is a way to do without them."""
    if missing := [name.replace("_", "-") for name in modules if importlib.util.find_spec(name) is None]:
        fix = f"Run `pip install {' '.join(missing)}`{f', or {otherwise}' if otherwise else ''}."
        raise OscarError(f"{purpose} needs {' and '.join(missing)}. {fix}")
