import copy
import json

import pytest

from oscar_eval.fidelity.passages import read_passages
from oscar_kv import OscarError, calibrate
from oscar_kv.attention import Windows
from oscar_kv.calibration.sequences import default_texts, pieces
from oscar_kv.texts.chat import Chat, render
from oscar_kv.texts.documents import read_prompt, read_texts
from tests.tiny_models import tiny_model, tiny_tokenizer


def each(body):
    return "{% for m in messages %}" + body + "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"


def calling(arguments):
    calls = "{% for call in m.tool_calls or [] %}{{ call.function.name }}(" + arguments + "){% endfor %}"
    return "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}" + each(SAID + calls)


SAID = "<{{ m.role }}>{{ m.content }}"
MAPPING = calling("{% for name, value in call.function.arguments.items() %}{{ name }}={{ value }}{% endfor %}")
ALTERNATING = each(
    "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Bad role') }}{% endif %}" + SAID
)
NO_SYSTEM = each("{% if m.role in ('user', 'assistant') %}" + SAID + "{% endif %}")
FUNCTION = {"name": "weather", "parameters": {}}
TOOLS = [{"type": "function", "function": FUNCTION}]
ASK = {"role": "user", "content": "Rain?"}


def call(arguments):
    return {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


def with_template(template):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def saved(folder, record):
    (folder / "a.json").write_text(json.dumps(record))
    return folder / "a.json"


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [ASK], "tools": TOOLS, "system": "Be brief.", "context": "Clouds."},
        {"prompt": "Rain?", "Tools": json.dumps(TOOLS), "system_prompt": "Be brief.", "passage": ["Clouds."]},
        {"turns": [ASK], "functions": [FUNCTION], "system": [{"text": "Be brief."}], "document": "Clouds."},
        {
            "messages": [{"role": "system", "content": "Be brief."}, ASK],
            **{"system": "Be brief.", "context": "Clouds.", "tools": TOOLS, "tool_choice": "auto"},
        },
    ],
)
def test_every_field_of_the_prompt_reaches_the_model(tmp_path, record):
    tokenizer, path = with_template(MAPPING), saved(tmp_path, record)
    text = "[weather]<system>Be brief.<user>Clouds.\n\nRain?"
    assert list(pieces(tokenizer, read_texts(path))) == [text]
    assert render(tokenizer, read_prompt(path), reply=True) == text + "<assistant>"


def test_check_scores_a_chat_with_its_tools(tmp_path):
    tokenizer, path = with_template(MAPPING), saved(tmp_path, {"prompt": "word " * 60, "tools": TOOLS})
    (passage,) = read_passages([path], tokenizer, tiny_model().config, Windows(4, 8), context=None, count=1)
    assert tokenizer.decode(passage.ids).startswith("[weather]<user>word")


def test_a_text_with_a_context_stays_a_text(tmp_path):
    assert read_prompt(saved(tmp_path, {"text": "Rain?", "context": "Clouds.", "tools": []})) == "Clouds.\n\nRain?"


def test_fields_that_the_prompt_already_holds_are_not_repeated(tmp_path):
    parts = {"context": "Dark clouds have come over the hills.", "question": "Rain?", "choices": ["Yes", "No"]}
    prompt = "Read: {context}\n{question} Yes or No".format(**parts)
    assert read_prompt(saved(tmp_path, {"prompt": prompt, **parts})) == prompt


def test_a_chats_own_switches_win(tmp_path):
    chat = read_prompt(saved(tmp_path, {"messages": [ASK], "chat_template_kwargs": {"a": 1}}))
    assert render(with_template("{{ a }}{{ b }}"), chat, reply=True, a=2, b=3) == "13"


@pytest.mark.parametrize("arguments", ['{"city": "Graz"}', {"city": "Graz"}])
@pytest.mark.parametrize(
    ("template", "shown"),
    [
        (MAPPING, "city=Graz"),
        (calling("{{ call.function.arguments | tojson }}"), '{"city": "Graz"}'),
        (calling("{{ '' + call.function.arguments }}"), '{"city": "Graz"}'),
    ],
)
def test_arguments_take_the_form_that_the_template_wants(arguments, template, shown):
    before = copy.deepcopy(chat := [ASK, call(arguments)])
    assert list(pieces(with_template(template), [chat])) == [f"<user>Rain?<assistant>f({shown})"]
    assert chat == before


@pytest.mark.parametrize(
    ("template", "role", "text"),
    [
        (ALTERNATING, "system", "<user>Be brief.\n\nRain?"),
        (NO_SYSTEM, "system", "<user>Be brief.\n\nRain?"),
        (NO_SYSTEM, "developer", "<user>Be brief.\n\nRain?"),
        (NO_SYSTEM.replace("'user'", "'system', 'user'"), "developer", "<system>Be brief.<user>Rain?"),
    ],
)
def test_instructions_take_a_role_that_the_template_knows(template, role, text):
    assert list(pieces(with_template(template), [[{"role": role, "content": "Be brief."}, ASK]])) == [text]


def test_the_default_text_calibrates_without_a_system_role():
    assert calibrate(tiny_model(), with_template(ALTERNATING), method="paper", tokens=1024).method == "paper"
    assert "<user>You are a travel assistant" in "".join(pieces(with_template(ALTERNATING), default_texts()))


@pytest.mark.parametrize("template", [MAPPING, NO_SYSTEM])
def test_the_default_chats_are_as_the_template_writes_them(template):
    tokenizer, chats = with_template(template), [text for text in default_texts() if not isinstance(text, str)]
    assert list(pieces(tokenizer, chats)) == tokenizer.apply_chat_template(chats, tokenize=False)


@pytest.mark.parametrize(
    ("template", "chat", "cause"),
    [
        (each(SAID), Chat([ASK], {"tools": TOOLS}), "ignores the chat's `tools`"),
        (each(SAID), Chat([ASK], {"documents": [{"text": "Clouds."}]}), "ignores the chat's `documents`"),
        (each(SAID), [ASK, call("{}")], "ignores the chat's tool calls"),
        (NO_SYSTEM, [ASK, {"role": "tool", "content": "Wet."}], "ignores the chat's tool results"),
        (ALTERNATING, [ASK, ASK], r"refuses the chat \(Bad role\)"),
    ],
)
def test_what_a_template_cannot_show_is_refused(template, chat, cause):
    with pytest.raises(OscarError, match=cause):
        render(with_template(template), chat, reply=True)


def test_without_a_template_tools_and_calls_are_json():
    text = render(with_template(None), Chat([ASK, call("{}")], {"tools": TOOLS}), reply=False)
    assert text == "\n\n".join([json.dumps(TOOLS), "Rain?", "", json.dumps(call("{}")["tool_calls"])])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"response_format": {"type": "json_object"}}, "has `response_format`"),
        ({"tools": TOOLS, "tool_choice": "required"}, "has `tool_choice`"),
        ({"choices": ["Yes", "No"]}, "has 'choices'"),
        ({"input": "Clouds."}, "has 'input'"),
        ({"tools": ["weather"]}, "'tools' is not a list of objects"),
        ({"tools": "[{"}, "'tools'.* not valid JSON"),
        ({"context": {"a": 1}}, "'context' has content that is not text"),
    ],
)
def test_a_field_that_cannot_be_used_is_refused(tmp_path, fields, cause):
    with pytest.raises(OscarError, match=cause):
        read_prompt(saved(tmp_path, {"messages": [ASK], **fields}))
