"""The parts of a model's reply that are graded."""

import re
import textwrap

_THINKING_TAGS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",  # Mistral
    "<seed:think>": "</seed:think>",
    "<mm:think>": "</mm:think>",  # MiniMax
    "◁think▷": "◁/think▷",  # Kimi
    "<|START_THINKING|>": "<|END_THINKING|>",  # Cohere
    "<|channel|>analysis": "<|channel|>final<|message|>",  # gpt-oss
    "<|channel>thought": "<channel|>",  # Gemma 4
}
_OPENINGS, _CLOSINGS = tuple(_THINKING_TAGS), tuple(_THINKING_TAGS.values())
_FENCE = re.compile(r"(`{3,})[ \t]*([\w+#.-]*)[ \t]*$")
_PYTHON = ("", "python", "python3", "py", "py3")


def opens_thinking(prompt: str) -> bool:
    """Whether a rendered chat prompt ends inside a thinking block, so that the reply has no opening tag."""
    return prompt.rstrip().endswith(_OPENINGS)


def began_in_thinking(reply: str, *, cut_off: bool) -> bool | None:
    """What `opens_thinking` says of a reply's prompt. None if the reply was cut off before any tag."""
    tags = [(reply.find(tag), tag in _CLOSINGS) for tag in _OPENINGS + _CLOSINGS if tag in reply]
    return min(tags)[1] if tags else None if cut_off else False


def final_answer(reply: str, *, cut_off: bool, starts_thinking: bool | None) -> str:
    """The reply after its thinking; empty if that never ended. Runs of format 1 may not know `starts_thinking`."""
    end = max((reply.rfind(tag) + len(tag) for tag in _CLOSINGS if tag in reply), default=0)
    if not end and cut_off and starts_thinking is not False:
        return ""
    answer = reply[end:]
    return answer[: min((answer.find(tag) for tag in _OPENINGS if tag in answer), default=len(answer))]


def extract_code(answer: str, wanted: str) -> str:
    """The last Python block that matches the pattern `wanted`, else the last one, else the whole answer."""
    blocks = _python_blocks(answer) or [answer]
    code = next((block for block in reversed(blocks) if re.search(wanted, block)), blocks[-1])
    # Graders put their own lines first, where such an import would be a syntax error.
    return re.sub(r"(?m)^from __future__ import .*$", "", textwrap.dedent(code))


def _python_blocks(answer: str) -> list[str]:
    blocks: list[tuple[str, list[str]]] = []
    fence = ""
    for line in re.split(r"\r?\n", answer):
        if not fence:
            # Only the line's end can hold a fence, and searching a long run of backticks is quadratic.
            if opening := _FENCE.search(line[-40:]):
                fence = opening[1]
                blocks.append((opening[2].lower(), []))
        elif line.strip().startswith(fence):
            fence = ""
        else:
            blocks[-1][1].append(line)
    # A block without a language beside one marked as Python is usually a sample of output.
    for languages in (_PYTHON[1:], _PYTHON):
        if found := ["\n".join(lines) for language, lines in blocks if language in languages and any(lines)]:
            return found
    return []
