"""The rules by which a reply's answer is right. Each takes the answers of which one is expected."""

import logging
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import NamedTuple

from oscar_eval.tasks.finals import final_choice, final_expression, last_boxes

CHOICES = "ABCDEFGHIJ"
DEFAULT_RULE = "contains"

# A letter or digit of a script that puts spaces around its words: not Thai, Lao, Chinese, Japanese or Korean.
_LETTER = r"[^\W_\u0e00-\u0eff\u2e80-\ud7ff]"
# One value, of which no part is an answer: 2025-03-10, \frac{1}{2}, -1.5e-3, 1/2, 10:30, 2^8.
_NUMBER = re.compile(r"\d+(-\d+){2,}|\\[dt]?frac\{\d+\}\{\d+\}|((?<!\w)-[$€£]?)?\d+(([.:/⁄^]|e[-+]?)\d+)*")
_TYPOGRAPHY = str.maketrans("‘’“”−–", "''\"\"--")


def match_contains(answer: str, expected: Sequence[str]) -> bool:
    text = _normal(answer)
    inside_numbers = {at for number in _NUMBER.finditer(text) for at in range(number.start() + 1, number.end())}
    return any(
        inside_numbers.isdisjoint(found.span(1))
        for wanted in expected
        for found in re.finditer(f"(?=({_whole_words(_normal(wanted))}))", text)
    )


def match_exact(answer: str, expected: Sequence[str]) -> bool:
    def bare(text: str) -> str:
        return _normal(text).lstrip("\"' ").rstrip("\"' .。") or text.strip()

    return bare(answer) in map(bare, expected)


def match_regex(answer: str, expected: Sequence[str]) -> bool:
    return any(re.search(pattern, answer.strip()) for pattern in expected)


def match_choice(answer: str, expected: Sequence[str]) -> bool | None:
    letter = final_choice(answer, CHOICES)
    return None if letter is None else letter in expected


def match_mathematics(answer: str, expected: Sequence[str]) -> bool | None:
    """On the main thread only: math-verify times out by SIGALRM."""
    from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # on a timeout it would print the whole reply
    patterns = [LatexExtractionConfig(boxed_match_priority=0), ExprExtractionConfig()]
    if not (given := parse(final := final_expression(answer), patterns)):
        return None
    for wanted in (parse(f"\\boxed{{{text}}}", patterns) for text in expected):
        if verify(wanted, given):
            return True
        # Where several values are asked for, each may have a box in a sentence of its own.
        parts = len(wanted[0]) if wanted and getattr(wanted[0], "is_FiniteSet", False) else 1
        if parts > 1 and final == last_boxes(answer, 1) and verify(wanted, parse(last_boxes(answer, parts), patterns)):
            return True
    return False


class Rule(NamedTuple):
    match: Callable[[str, Sequence[str]], bool | None]  # None if the reply has no answer of the rule's kind
    meaning: str  # ends the sentence "A reply is right if"


RULES = {
    "contains": Rule(
        match_contains, "it holds an expected answer as whole words or numbers, in any letter case and spacing"
    ),
    "exact": Rule(
        match_exact, "it is an expected answer, apart from letter case, spacing, and quotes or a full stop around it"
    ),
    "regex": Rule(match_regex, "an expected pattern matches somewhere in it"),
    "choice": Rule(match_choice, "the letter that it ends on is an expected one"),
    "math": Rule(match_mathematics, "math-verify finds its final answer equal to an expected one"),
}


def _normal(text: str) -> str:
    """Without letter case, typography, Markdown's bold and code, and commas between thousands. 12.50 becomes 12.5."""
    text = re.sub(r"(\*\*|`)([^*`\n]+)\1", lambda marked: marked[2].strip() or marked[0], text)
    text = " ".join(unicodedata.normalize("NFC", text).casefold().translate(_TYPOGRAPHY).split())
    text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", text)
    # A version or an address, such as 1.2.10 or v3.10, keeps its zeros.
    decimal = rf"(?<!{_LETTER})(?<!\.)(\d*)\.(\d+)(?!\.?\d)"
    return re.sub(decimal, lambda found: f"{found[1] or 0}.{found[2].rstrip('0')}".rstrip("."), text)


def _whole_words(text: str) -> str:
    """A pattern that finds "york" in "(york)." but not in "yorker", and -42 not in "40-42"."""
    before = rf"(?<!{_LETTER})" if re.match(rf"{_LETTER}|-\d", text) else ""
    return before + re.escape(text) + (rf"(?!{_LETTER})" if re.match(_LETTER, text[-1]) else "")
