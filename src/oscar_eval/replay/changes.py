"""How one answer differs from BF16's, in what its reader would notice."""

import contextlib
import json
import re
from dataclasses import dataclass
from typing import Any

from oscar_eval.replay.answers import Answer, first_difference
from oscar_eval.replay.requests import Logged
from oscar_eval.tasks.replies import final_answer

_LOOP_TOKENS, _LOOP_TURNS, _LONGEST_TURN = 32, 3, 128
_CALL_START = re.compile(r'\{\s*"(?:name|arguments|parameters)"\s*:')
_TAGGED_CALL = re.compile(r"<function=([^>\s]{1,200})>(.*?)(?:</function>|\Z)", re.DOTALL)
_FENCED = re.compile(r"```(?:json)?\s*\n(.*?)```", re.DOTALL | re.IGNORECASE)


@dataclass(frozen=True)
class Changes:
    """None stands where a measure does not apply, which depends on the request and on BF16's answer alone."""

    kl: list[float]
    first_difference: int | None
    differs: bool
    other_tool: bool | None
    other_call: bool | None  # in its name or its arguments
    invalid_json: bool | None
    other_json: bool | None  # or none
    loops: bool
    tokens: int


def changes(request: Logged, reference: Answer, answer: Answer) -> Changes:
    at = first_difference(answer.tokens, reference.tokens)
    expected, calls = tool_calls(reference), tool_calls(answer)
    may_call = bool(expected) or "tools" in request.body
    expected_json, found_json = None if expected else json_value(reference), json_value(answer)
    return Changes(
        answer.kl,
        at,
        at is not None,
        [name for name, _ in calls] != [name for name, _ in expected] if may_call else None,
        calls != expected if may_call else None,
        found_json is None if expected_json else None,
        found_json != expected_json if expected_json else None,
        answer.cut_off and ends_in_a_loop(answer.tokens),
        len(answer.tokens),
    )


def tool_calls(answer: Answer) -> list[tuple[str, str]]:
    """Names and canonical arguments, sorted. Without a server's parser, calls are found as JSON or in function tags."""
    if answer.calls:
        return sorted((name, _canonical(arguments) or arguments) for name, arguments in answer.calls)
    text, end = _final(answer), 0
    calls = [(name, _canonical(body) or body.strip()) for name, body in _TAGGED_CALL.findall(text)]
    for start in () if calls else _CALL_START.finditer(text):
        with contextlib.suppress(ValueError, RecursionError):
            if start.start() >= end:
                call, end = _DECODER.raw_decode(text, start.start())
                arguments = call.get("arguments", call.get("parameters"))
                if isinstance(call.get("name"), str) and arguments is not None:
                    calls.append((call["name"], json.dumps(arguments, sort_keys=True)))
    return sorted(calls)


def json_value(answer: Answer) -> str | None:
    """The object or array that is the whole answer, or its first code block, in canonical form."""
    text = _final(answer)
    return _canonical(text) or (_canonical(fenced[1]) if (fenced := _FENCED.search(text)) else None)


def ends_in_a_loop(tokens: list[int]) -> bool:
    """Whether at least the last 32 tokens are one run of tokens, three or more times over."""
    spans = ((turn, max(_LOOP_TOKENS, _LOOP_TURNS * turn)) for turn in range(1, _LONGEST_TURN + 1))
    return any(span <= len(tokens) and tokens[-span:-turn] == tokens[turn - span :] for turn, span in spans)


def _final(answer: Answer) -> str:
    return final_answer(answer.text, cut_off=answer.cut_off, starts_thinking=False)


def _canonical(text: str) -> str | None:
    """Spacing, the order of keys and the spelling of numbers make no difference."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := _DECODER.decode(text), dict | list):
            return json.dumps(value, sort_keys=True)
    return None


def _number(digits: str) -> float:
    return int(value) if (value := float(digits)).is_integer() else value


def _no_json(word: str) -> Any:
    raise ValueError(word)


_DECODER = json.JSONDecoder(parse_float=_number, parse_constant=_no_json)
