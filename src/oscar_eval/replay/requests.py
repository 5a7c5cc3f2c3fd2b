"""One logged request, out of the shapes in which people log them. Its text is kept exactly as it was sent."""

import json
import re
from dataclasses import dataclass
from typing import Any

from oscar_eval.tasks.suites.base import MAX_PROMPT
from oscar_kv.errors import OscarError
from oscar_kv.texts.records import REQUEST_FIELDS, request_fields
from oscar_kv.texts.tables import listed

# These change the model's probabilities as the reply goes, which only a server does.
CONSTRAINTS = (
    *("response_format", "tool_choice", "structured_outputs", "logit_bias", "regex", "ebnf", "json_schema"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)
_SENT = (
    *CONSTRAINTS,
    *("stop", "stop_token_ids", "reasoning_effort", "parallel_tool_calls", "add_special_tokens"),
    *("add_generation_prompt", "continue_final_message"),
)
_DEFAULTS = {"parallel_tool_calls": True, "add_generation_prompt": True, "continue_final_message": False}
_WRAPPERS = ("body", "request", "request_body")
_PROMPTS = ("messages", "conversations", "prompt")
_LIMITS = ("max_completion_tokens", "max_tokens")
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}
_ROLES |= {"function_call": "assistant", "function": "tool", "observation": "tool", "function_response": "tool"}


@dataclass(frozen=True, eq=False)
class Logged:
    where: str  # its place in the log
    key: str  # a hash of the body
    conversation: str  # requests that continue one another have the same
    body: dict[str, Any]  # for OpenAI's API: `messages` or `prompt`, `max_tokens`, and what else decides a reply

    @property
    def is_constrained(self) -> bool:
        functions = (tool.get("function") for tool in self.body.get("tools", ()))
        is_strict = any(isinstance(function, dict) and function.get("strict") for function in functions)
        return is_strict or any(self.body.get(name, "none") != "none" for name in CONSTRAINTS)


def request_body(value: Any, where: str, max_tokens: int) -> tuple[dict[str, Any], set[str]]:
    """The body to send, and the names of the logged fields that it leaves out."""
    fields, unused = _unwrapped(value, where)
    if len(prompts := [name for name in _PROMPTS if name in fields]) > 1:
        raise OscarError(f"{where} is ambiguous: it has {listed(prompts)}. Keep one of them.")
    prompt = fields.pop(prompts[0])
    limit = [fields.pop(name) for name in _LIMITS if name in fields] or [max_tokens]
    if type(limit[0]) not in (int, float) or limit[0] < 1 or limit[0] % 1:  # a table exports 9 as 9.0
        raise OscarError(f"{where} has a `max_tokens` that is no whole number above 0. Correct it.")
    if "function_call" in fields:  # as the API wrote `tool_choice` at first
        call = fields.pop("function_call")
        fields["tool_choice"] = {"type": "function", "function": call} if isinstance(call, dict) else call
    body: dict[str, Any] = request_fields(fields, where) | {"max_tokens": min(int(limit[0]), max_tokens)}
    body |= {name: fields[name] for name in _SENT if name in fields and name not in REQUEST_FIELDS}
    if "tools" in body:  # ShareGPT lists the bare functions
        body["tools"] = [tool if "type" in tool else {"type": "function", "function": tool} for tool in body["tools"]]
    stops = body.get("stop", [])
    if not isinstance(stops, str) and not (isinstance(stops, list) and all(isinstance(s, str) and s for s in stops)):
        raise OscarError(f"{where} has a `stop` that is no text or list of texts. Correct it.")
    if prompts == ["prompt"]:
        body["prompt"] = _prompt(prompt, where)
    else:
        body["messages"] = _messages(prompt, fields.pop("system", None), where, "continue_final_message" in body)
    try:
        text = json.dumps(body, ensure_ascii=False, allow_nan=False)
    except ValueError:
        raise OscarError(f"{where} holds NaN or Infinity, which no server takes. Write null in its place.") from None
    if len(text) > MAX_PROMPT:
        raise OscarError(f"{where} has over {MAX_PROMPT:,} characters. Shorten it.")
    if half := re.search("[\ud800-\udfff]", text):
        raise OscarError(f"{where} has half of a character, \\u{ord(half[0]):x}. Remove it.")
    return body, unused | fields.keys() - {*_SENT, *REQUEST_FIELDS}


def _unwrapped(value: Any, where: str) -> tuple[dict[str, Any], set[str]]:
    """The request's filled fields, and the names of those around it."""
    value, around = {"messages": value} if isinstance(value, list) else value, set[str]()
    while isinstance(value := _decoded(value, where), dict):
        extra = value["extra_body"] if isinstance(value.get("extra_body"), dict) else {}
        fields = {name.strip().casefold(): item for name, item in (value | extra).items() if name != "extra_body"}
        fields = {name: item for name, item in fields.items() if item not in (None, "", [], {}, _DEFAULTS.get(name))}
        if not fields.keys().isdisjoint(_PROMPTS):
            return fields, around
        if not (wrapper := next((name for name in _WRAPPERS if name in fields), None)):
            found = f", only {listed(list(fields))}" if fields else ""
            raise OscarError(f"{where} has no `messages`, `prompt` or `conversations`{found}. Log the request too.")
        value = fields.pop(wrapper)
        around |= fields.keys()
    raise OscarError(f"{where} is no request. Write each as a JSON object with `messages` or `prompt`.")


def _decoded(value: Any, where: str) -> Any:
    """Gateways and tables keep a part of a record as a string of JSON."""
    try:
        return json.loads(value) if isinstance(value, str) and value.lstrip().startswith(("{", "[")) else value
    except (ValueError, RecursionError) as error:
        raise OscarError(f"{where} holds a string that is not valid JSON ({error}). Correct it.") from None


def _prompt(prompt: Any, where: str) -> str | list[int]:
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    is_ids = isinstance(prompt, list) and all(type(token) is int and token >= 0 for token in prompt)
    if not (prompt and (is_ids or isinstance(prompt, str))):
        raise OscarError(f"{where} has a `prompt` that is not one text or one list of tokens. Give each its own line.")
    return prompt


def _messages(turns: Any, system: Any, where: str, continues: bool) -> list[dict[str, Any]]:
    """Up to the reply, where that was logged as the chat's end."""
    if not isinstance(turns := _decoded(turns, where), list):
        raise OscarError(f"{where} has messages that are no list. Correct it.")
    messages = [_message(turn, f"{where}, message {number}") for number, turn in enumerate(turns, 1)]
    if system:
        messages.insert(0, _message({"role": "system", "content": system}, f"{where}, 'system'"))
    while messages and messages[-1]["role"] == "assistant" and not continues:
        messages.pop()
    if not messages:
        raise OscarError(f"{where} asks nothing. Give it a message of the user.")
    for at, message in enumerate(messages):  # older formats have no ids, and servers want them
        for number, call in enumerate(message.get("tool_calls", ())):
            call.setdefault("id", f"c{at:04}{number:04}")
        if message["role"] == "tool":
            message.setdefault("tool_call_id", f"c{max(at - 1, 0):04}0000")
    return messages


def _message(turn: Any, where: str) -> dict[str, Any]:
    turn = {name.strip().casefold(): item for name, item in turn.items()} if isinstance(turn, dict) else {}
    if turn.keys().isdisjoint(("content", "value", "tool_calls", "function_call")):
        raise OscarError(f"{where} is not a chat message. Give each message a `role` and a `content`.")
    role = str(turn.pop("role", None) or turn.pop("from", None)).strip().casefold()
    if role not in _ROLES:
        raise OscarError(f"{where} has the unknown role {role[:40]!r}. Use system, developer, user, assistant or tool.")
    content = turn.pop("content", None) or turn.pop("value", None) or ""
    parts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in _as_list(content)]
    if not all(isinstance(part, str) for part in parts):
        raise OscarError(f"{where} has content that is not text, such as an image. Only text can be replayed.")
    calls = _as_list(turn.pop("tool_calls", None) or turn.pop("function_call", None) or [])
    if role == "function_call":
        calls, parts = _as_list(_decoded(content, where)), []
    message = {name: item for name, item in turn.items() if item is not None}
    message |= {"role": _ROLES[role], "content": "\n".join(parts)}
    return message | ({"tool_calls": [_call(call, where) for call in calls]} if calls else {})


def _call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise OscarError(f"{where} has a tool call without a name. Correct it.")
    arguments = function.get("arguments") or {}
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    identified = {"id": call["id"]} if call.get("id") else {}
    return identified | {"type": "function", "function": {"name": function["name"], "arguments": text}}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
