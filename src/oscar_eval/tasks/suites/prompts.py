"""A user's own prompts or chats, each with the answers that count as right."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from oscar_eval.tasks.datasets import Row
from oscar_eval.tasks.expected import expected_answers, expressions, readings
from oscar_eval.tasks.matching import CHOICES, DEFAULT_RULE, RULES
from oscar_eval.tasks.suites.base import MatchedTask, digest
from oscar_kv.errors import OscarError
from oscar_kv.texts.chat import TEMPLATE_FIELDS, Chat, Document
from oscar_kv.texts.records import REQUEST_FIELDS, clean, field_documents, request_fields
from oscar_kv.texts.tables import as_records, listed

_PROMPT = ("prompt", "messages", "question", "problem", "input", "instruction", "text")
_ANSWER = ("answer", "answers", "expected", "expected_answer", "expected_output", "target", "reference", "ideal")
_CONTEXT = ("context", "document", "passage")
_DECODING = ("stop", "logit_bias", "structured_outputs", "reasoning_effort", "parallel_tool_calls")  # sent as they are
# Without these a prompt would silently be another.
_UNSENT = ("choices", "options", "extra_body", "guided_json", "guided_regex", "guided_choice", "guided_grammar")


class Prompts(MatchedTask):
    """The answers and rules are no part of the fingerprint: after a change to them, the replies are graded again."""

    name = "prompts"
    max_tokens = 1024
    temperature = 0.0  # so that two methods differ by their caches alone
    retrieval = True
    columns = (_PROMPT, (*_ANSWER, "messages"))

    def __init__(self, data: Sequence[Path], limit: int | None = None, rule: str | None = None) -> None:
        self._rule = rule
        super().__init__(data, limit)
        self.grader = digest(3, self.expected)
        fields = {name for problem in self.problems.values() for name in problem.get("fields", ())}
        self.server_fields = sorted(fields.difference(TEMPLATE_FIELDS))  # a chat template cannot apply these

    def read(self, row: Row) -> dict[str, Any]:
        if unsent := [name for name, value in row.filled(*_UNSENT).items() if value]:
            raise OscarError(
                f"{row.where} has {unsent[0]!r}, which the model would not see. "
                "Write it into the prompt, or use `response_format`."
            )
        messages = _chat(row)
        if messages[-1]["role"] == "assistant":  # its text is the expected answer
            if row.filled(*_ANSWER):
                raise OscarError(
                    f"{row.where} is ambiguous: it has an answer, and its chat ends with one. Keep one of them."
                )
            messages.pop()
        if not messages or messages[-1]["role"] not in ("user", "tool"):
            raise OscarError(f"{row.where} asks nothing. End its chat with a message of the user or a tool.")
        if context := _only(row, _CONTEXT):
            first = next((message for message in messages if message["role"] == "user"), messages[-1])
            first["content"] = f"{clean(row.text(context))}\n\n{first['content']}"
        if system := clean(row.text("system", "system_prompt", default="")):
            messages.insert(0, {"role": "system", "content": system})
        fields = request_fields(row.filled(*REQUEST_FIELDS), row.where) | row.filled(*_DECODING)
        return {"messages": messages} | ({"fields": fields} if fields else {})

    def read_answers(self, problem: str, row: Row) -> None:
        if column := _only(row, _ANSWER):
            answers = expected_answers(row, column)
        elif (last := _chat(row)[-1])["role"] == "assistant" and last["content"]:
            answers = [last["content"]]
        else:
            raise row.lacks(_ANSWER[0])
        rule = row.text("match", default="").strip().lower() or self._rule
        if rule is None and all(len(answer) == 1 and answer in CHOICES for answer in answers):
            raise OscarError(
                f"{row.where} expects the letter {answers[0]}, which a wrong reply may hold too. "
                "Pass --match choice for multiple choice, or else --match contains."
            )
        rule = rule or DEFAULT_RULE
        self.expected[problem] = rule, [reading for answer in answers for reading in _for_rule(rule, answer, row)]

    def prompt(self, problem: str, seed: int) -> Document:
        return Chat(self.problems[problem]["messages"], self.problems[problem].get("fields"))

    def settings(self) -> dict[str, Any]:
        return {"match": list(dict.fromkeys(rule for rule, _ in self.expected.values()))}


def _only(row: Row, names: Sequence[str]) -> str | None:
    """The one of these columns that is filled."""
    filled = row.filled(*names)
    if len({str(value) for value in filled.values()}) > 1:
        raise OscarError(f"{row.where} is ambiguous: it has {listed(list(filled))}. Keep one of them.")
    return next(iter(filled), None)


def _chat(row: Row) -> list[dict[str, Any]]:
    chats = {}
    for name, value in row.filled(*_PROMPT).items():
        found = field_documents(name, as_records(value) if isinstance(value, list) else row.text(name), row.where)
        if len(found) != 1:
            raise OscarError(f"{row.where}, {name!r} holds {len(found)} prompts. Give each row one text or one chat.")
        chats[name] = [{"role": "user", "content": found[0]}] if isinstance(found[0], str) else found[0]
    if not chats:
        raise row.lacks(_PROMPT[0])
    # Many data sets repeat a chat's first message as `prompt`; there is nothing to choose then.
    longest = max(chats.values(), key=len)
    if not all(message in longest for chat in chats.values() for message in chat):
        raise OscarError(f"{row.where} is ambiguous: it has {listed(list(chats))}. Keep one, or name one `context`.")
    return longest


def _for_rule(rule: str, answer: str, row: Row) -> list[str]:
    """The forms of an expected answer that the rule compares with."""
    if rule not in RULES:
        raise OscarError(f"{row.where} has the unknown match {rule[:40]!r}. Use one of: {', '.join(RULES)}.")
    if rule == "regex":
        try:
            return [re.compile(answer).pattern]
        except (re.error, OverflowError) as error:
            raise OscarError(f"{row.where} has an answer that is no regular expression ({error}). Fix it.") from error
    if rule == "choice":
        if not (letter := re.fullmatch(rf"\(?([{CHOICES}])[).]?", answer.upper())):
            raise OscarError(f"{row.where} expects no letter from A to {CHOICES[-1]}. Give one, or change --match.")
        return [letter[1]]
    return expressions(answer, row) if rule == "math" else readings(answer, row)
