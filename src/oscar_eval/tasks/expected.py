"""A row's expected answer, however its author or a spreadsheet wrote it."""

import ast
import contextlib
import json
import re
from decimal import Decimal
from typing import Any

from oscar_eval.tasks.datasets import Row, as_text
from oscar_kv.errors import OscarError

_DELIMITED = re.compile(r"\$\$([^$]+)\$\$|\$([^$]+)\$|\\\((.+)\\\)|\\\[(.+)\\\]", re.DOTALL)
_DECIMAL_COMMA = re.compile(r"-?(\d+|\d{1,3}([. \xa0\u202f]\d{3})+),\d+ ?%?")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")


def expected_answers(row: Row, *names: str) -> list[str]:
    """The answer, or list of answers, in the first of these columns that is filled."""
    value = row.get(*names)
    if isinstance(value, str) and (texts := _listed_texts(value.strip())):
        value = texts
    items = value if isinstance(value, list) else [value]
    if not items or not all(isinstance(item, str | int | float) and str(item).strip() for item in items):
        raise row.lacks(names[0])
    texts = [as_text(format(Decimal(str(item)), "f") if _is_fraction(item) else item).strip() for item in items]
    # GSM8K and its followers put a worked solution first.
    return [solved[1] if (solved := re.search(r"\n#### +(\S.*)\Z", text)) else text for text in texts]


def readings(answer: str, row: Row) -> list[str]:
    """An answer as written, and with a point where it is a number that a spreadsheet wrote with a decimal comma."""
    if row.delimiter is None or not _DECIMAL_COMMA.fullmatch(answer):
        return [answer]
    if not _THOUSANDS.fullmatch(answer):
        return [answer, re.sub(r"[.\s]", "", answer).replace(",", ".")]
    if row.delimiter == ";":
        raise OscarError(
            f"{row.where} is ambiguous: the comma of {answer} may mark decimals or thousands. "
            f"Write {answer.replace(',', '.')} or {answer.replace(',', '')}."
        )
    return [answer]


def expressions(answer: str, row: Row) -> list[str]:
    """The readings of an answer as LaTeX, without the delimiters of a formula."""
    if delimited := _DELIMITED.fullmatch(answer):
        answer = delimited[delimited.lastindex or 0].strip()
    answer = answer.replace("−", "-").strip("$")
    if re.fullmatch(r"-?\d+(\.\d+)?[eE][-+]\d{1,3}", answer):  # a spreadsheet's 1E-05
        answer = format(Decimal(answer), "f")
    return readings(answer, row)


def _is_fraction(value: Any) -> bool:
    return isinstance(value, float) and not value.is_integer()  # str() would write 1e-05


def _listed_texts(cell: str) -> list[str]:
    """The strings of a list that JSON or pandas saved as text. Numbers in brackets are one answer, not a list."""
    for parse in (json.loads, ast.literal_eval) if re.match(r"""\[\s*["']""", cell) else ():
        # Python would read the LaTeX in '\frac' as an escape; what it wrote itself has the backslash doubled.
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            items = parse(re.sub(r"""(\\[\\"']|\\u[0-9a-fA-F]{4})|\\""", lambda found: found[1] or "\\\\", cell))
            if isinstance(items, list) and all(isinstance(item, str) for item in items):
                return items
    return []
