"""The answer that a reply ends on. One that it tries on the way, or takes back, does not count."""

import re

_GRADED_CHARACTERS = 20_000  # the answer is at the end, and patterns are slow on a long degenerate reply

_MARKUP = r"[\s*_}\"]{0,4}"
_DECORATION = r"""(?:[\s*_`$(\[{"']|\\(?:boxed|fbox|text|textbf|mathrm|mathbf|[(\[])|(?i:option|choice)\b){0,12}"""
_CLOSING = r"""(?:[ *_`$)\]}"']|\\[)\]]){0,12}"""
_IS = rf"{_MARKUP}(?:(?:is|must be|should be)\b(?:,? ?(?:therefore|thus|actually|indeed),?)?{_MARKUP}:?|[:：])"
_STATED = rf"(?i:answer{_IS}|(?:final|correct|right|best) (?:choice|option){_IS}|final answer{_MARKUP}\n)"
# Before a statement, in its clause, these make it a thought and not the reply's answer.
_HEDGE = re.compile(
    r"(?i)\b(if|unless|whether|suppose|assum\w+|whoever|might|tempt\w+|thought|claims?|incorrect|wrong)\b"
)
_CLAUSE = re.compile(r"(?i)[.!?\n,;:—–]| - |\b(?:but|so|then|therefore|thus|hence)\b")
_RETRACTION = re.compile(r"(?i)\b(wait|actually|mistake|wrong|correction|oops|instead)\b")
_PROVISIONAL = re.compile(r"(?i)\b(first|case|step|so far|had)\b")  # before a box, in its clause
# A reply's last words, where they put a value in the place of an answer that it has taken back.
_VALUE = r"\$[^$=\n]{1,200}\$|\\\([^=\n]{1,200}?\\\)|-?\d(?:[\d,./]{0,40}\d)?"
_REPLACEMENT = re.compile(
    r"(?i)(?:(?:[.!?\n,;:—–]|\b(?:so|wait|no|actually)\b)[\s*]{0,4}"
    r"(?:(?:it|the result)(?:['’]s| is| should be| must be)(?: actually)?|I meant?)|\b(?:no|correction)[:,])"
    rf"[\s*]{{1,4}}({_VALUE})\*{{0,2}}(?:,? (?:instead|after all|not \S{{1,40}}))?[.!*]{{0,3}}\Z"
)
_CONDITION = re.compile(r"(?i)\b(?:if|unless|suppose|assum\w+|otherwise)\b[^.!?\n]*\Z")
_WORD = re.compile(r"[AI] (?!because|since|as\b|and\b|which\b)[a-z]")  # the article or the pronoun
_BRACES = re.compile(r"\\(?:boxed|fbox)\s*\{|\\.|[{}]")
# What stands between the boxes of one answer in several parts, as in "$x = \boxed{1}$ or $x = \boxed{2}$".
_PADDING = r"(?:[\s$*{}]|\\(?:[()\[\],; ]|q?quad|text)){0,20}"
_JOINT = re.compile(rf"{_PADDING}(?:,{_PADDING}(?:and|or)?|and|or){_PADDING}(?:[a-z](?:_\w)? ?= ?{_PADDING})?")


def final_choice(answer: str, letters: str) -> str | None:
    """The letter that is stated or boxed last. Without one, a weaker sign does: "B is correct", or a bare "B"."""
    answer = answer.strip()[-_GRADED_CHARACTERS:]
    capital = rf"[{letters}](?![^\W_]|[_^][\d{{]|[-'’][a-z])"  # and not "Both", "C_6H_6" or "D-glucose"
    letter = rf"({capital}|[{letters.lower()}](?=\)|{_CLOSING}\.?(?:\n|$)))"
    stated = re.finditer(rf"(?:{_STATED}|\\boxed|\\fbox){_DECORATION}{letter}", answer)
    # After "Answer:" an A is a choice, whatever follows. After "the answer is" it may be the article.
    found = [match for match in stated if ":" in match[0] or not _WORD.match(answer, match.start(1))]
    weaker = (
        rf"(?<!\w)({capital}){_CLOSING} is (?:the )?(?:correct|right|best|answer)\b",
        rf"(?:^|\n){_DECORATION}{letter}(?={_CLOSING}\.?\s*$)",  # alone on the last line
        rf"^{_DECORATION}({capital})(?=\**[).:].*$)",  # the whole reply repeats one choice
    )
    meant = [match for match in found if not _is_hedged(match)]
    signs = [list(re.finditer(pattern, answer)) for pattern in weaker]
    if meant and (retracted := _RETRACTION.search(answer, meant[-1].end())):
        later = [match for matches in signs for match in matches if match.start() >= retracted.end()]
        meant += sorted((match for match in later if not _is_hedged(match)), key=re.Match.start)
    for matches in (meant, *signs, found):
        if matches:
            undecided = re.match(rf"{_CLOSING}(?:or|/){_DECORATION}{capital}", answer[matches[-1].end() :])
            return None if undecided else matches[-1][1].upper()
    return None


def final_expression(answer: str) -> str:
    """The part of a reply in which math-verify is to look: the last box, unless a later statement replaces it."""
    answer = answer[-_GRADED_CHARACTERS:]
    boxes = _boxes(answer)
    after = boxes[-1][1] if boxes else 0
    stated = list(re.compile(rf"{_STATED}(?=[\s*]{{0,4}}[-\d$\\])").finditer(answer, after))
    if (boxes or stated) and (value := _replacement(answer[stated[-1].end() if stated else after :].rstrip())):
        return f"The answer is {value}"
    for found in reversed(stated):
        # After a box, "the answer is 0.33 or so" is a remark on it.
        concludes = bool(boxes) and _PROVISIONAL.search(_CLAUSE.split(answer[: boxes[-1][0]])[-1])
        is_final = concludes or re.search(
            r"(?i)(final|correct) answer", answer[max(0, found.start() - 8) : found.end()]
        )
        if not _is_hedged(found) and (not boxes or is_final or _RETRACTION.search(answer, after, found.start())):
            return "The answer is " + answer[found.end() :].replace("**", "").strip().partition("\n\n")[0]
    parts = 1
    while parts < len(boxes) and _JOINT.fullmatch(answer[boxes[-parts - 1][1] : boxes[-parts][0]]):
        parts += 1
    return last_boxes(answer, parts) or answer


def last_boxes(answer: str, count: int) -> str:
    """The last `count` boxes joined into one; empty if there is none."""
    contents = dict.fromkeys(content for _, _, content in _boxes(answer[-_GRADED_CHARACTERS:])[-count:])
    return f"\\boxed{{{', '.join(contents)}}}" if contents else ""


def _replacement(rest: str) -> str | None:
    """The value in a closing correction such as "Wait, it is 42." Without a retraction, "it is 12" is a step."""
    if (found := _REPLACEMENT.search(rest)) is None:
        return None
    before = rest[: found.start(1)][-200:]
    return found[1] if _RETRACTION.search(before) and not _CONDITION.search(before) else None


def _is_hedged(found: re.Match[str]) -> bool:
    before = found.string[max(0, found.start() - 80) : found.start()]
    return bool(_HEDGE.search(_CLAUSE.split(before)[-1]))


def _boxes(answer: str) -> list[tuple[int, int, str]]:
    """The start, end and content of each box that is closed and not empty. Of nested ones, the inner is the later."""
    boxes = []
    unclosed: list[re.Match[str]] = []
    for token in _BRACES.finditer(answer):
        if token[0] == "}" and unclosed:
            opening = unclosed.pop()
            if opening[0] != "{" and (content := answer[opening.end() : token.start()].strip()):
                boxes.append((opening.start(), token.end(), content))
        elif token[0].endswith("{") and token[0] != "\\{":
            unclosed.append(token)
    return sorted(boxes)
