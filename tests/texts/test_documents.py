import csv
import gzip
import io
import json
import os
import tracemalloc
import unicodedata

import pytest

from oscar_kv import OscarError, calibrate
from oscar_kv.calibration.sequences import default_texts
from oscar_kv.texts.documents import read_prompt, read_texts
from tests.tiny_models import tiny_model, tiny_tokenizer

DOCUMENTS = ['Café, "quoted"; and\ttabbed | piped.\n\nA second paragraph.', "    indented 中文 \u2028 😀", "007"]
CHAT = [{"role": "user", "content": "Hi,\nthere"}, {"role": "assistant", "content": "Hello"}]


def lines(records, **options):
    return "\n".join(json.dumps(record, **options) for record in records) + "\n"


def table(rows, **options):
    csv.writer(out := io.StringIO(), lineterminator="\n", **options).writerows(rows)
    return out.getvalue()


def forms(documents):
    records = [{"id": number, "text": text} for number, text in enumerate(documents)]
    rows = [["id", "text"], *enumerate(documents)]
    return {
        "strings.json": json.dumps(documents),
        "records.json": json.dumps(records, indent=2),
        "wrapped.json": json.dumps({"version": 1, "data": records}),
        "columns.json": json.dumps({"text": documents}),
        "really-lines.json": lines(records),
        "records.jsonl": lines(records, ensure_ascii=False),
        "pretty.jsonl": lines(records, indent=1),
        "blank-lines.JSONL": "\n \n" + lines(records).replace("\n", "\n\n") + '{"text": ""}\n{"text": null}\n',
        "prompt.ndjson": lines({" Prompt": f"\n{text}\r\n", "text": None} for text in documents),
        "lines.jsonl.txt": lines(records),
        "fenced.json": f"```json\n{json.dumps(documents)}\n```\n",
        "fenced.csv": f"```csv\n{table([['text'], *([text] for text in documents)])}```",
        "commas.csv": table(rows),
        "semicolons.CSV": "sep=;\n" + table(rows, delimiter=";"),
        "tabs.tsv": table(rows, delimiter="\t"),
        "titled.csv": table([["My prompts", ""], [], ["ID", " TEXT "], *rows[1:], ["", ""]], quoting=csv.QUOTE_ALL),
        "one-column.csv": table([["prompt"], *([text] for text in documents)]),
    }


SAVINGS = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "unmarked-le": lambda text: text.encode("utf-16-le"),
    "unmarked-be": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "decomposed": lambda text: unicodedata.normalize("NFD", text).encode(),
}


def write(folder, name, content):
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize("saving", SAVINGS)
def test_every_form_gives_the_same_documents(tmp_path, saving):
    for name, text in forms(DOCUMENTS).items():
        assert read_texts(write(tmp_path, name, SAVINGS[saving](text))) == DOCUMENTS, name
    for name, text in zip(("a.txt", "B.md", "c/d"), DOCUMENTS, strict=True):
        write(tmp_path / "folder", name, SAVINGS[saving](f"\n\n{text}\n\n"))
    for name in (".DS_Store", ".git/index", "Thumbs.db", "__MACOSX/a.txt"):
        write(tmp_path / "folder", name, b"\0\1\2")
    write(tmp_path / "folder", "empty.txt", "")
    assert read_texts(tmp_path / "folder") == DOCUMENTS


def test_the_same_content_gives_the_same_profile(tmp_path):
    documents, model, saved = default_texts()[:2], tiny_model(), set()
    for name, saving in [("records.jsonl", "utf-8"), ("semicolons.CSV", "utf-16"), ("wrapped.json", "bom")]:
        path = write(tmp_path, name, SAVINGS[saving](forms(documents)[name]))
        calibrate(model, tiny_tokenizer(), read_texts(path), tokens=2048).save(tmp_path / "profile")
        saved.add((tmp_path / "profile").read_bytes())
    assert len(saved) == 1


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps(CHAT)),
        ("a.json", json.dumps([CHAT])),
        ("a.jsonl", lines(CHAT)),
        ("a.jsonl", lines([{"messages": CHAT, "prompt": CHAT[0]["content"]}])),
        ("a.jsonl", lines([{"prompt": CHAT}])),
        ("a.json", json.dumps({"Messages": [{"Role": m["role"].upper(), "CONTENT": m["content"]} for m in CHAT]})),
        ("a.json", json.dumps([m | {"content": [{"type": "text", "text": m["content"]}], "name": None} for m in CHAT])),
        ("a.csv", table([["messages"], [json.dumps(CHAT)]])),
    ],
)
def test_chats(tmp_path, name, content):
    assert read_prompt(write(tmp_path, name, content)) == CHAT


def test_tool_calls_are_kept(tmp_path):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f"}}]}
    assert read_prompt(write(tmp_path, "a.json", json.dumps([CHAT[0], call]))) == [CHAT[0], call | {"content": ""}]


def test_a_prompt_is_one_document_as_written(tmp_path):
    assert read_prompt(write(tmp_path, "a.txt", '{"text": "x"}\n')) == '{"text": "x"}'
    assert read_texts(write(tmp_path, "a.txt", "[1] A footnote")) == ["[1] A footnote"]
    with pytest.raises(OscarError, match="holds 2 documents"):
        read_prompt(write(tmp_path, "a.json", '["x", "y"]'))


def test_stray_spaces_change_a_prompt_less_than_calibration(tmp_path):
    path = write(tmp_path, "a.txt", " One  \ntwo \n")
    assert (read_texts(path), read_prompt(path)) == (["One\ntwo"], "One  \ntwo")


def test_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, lines([{"text": "x"}]).encode())
    os.close(writer)
    assert read_prompt(f"/dev/fd/{reader}") == "x"
    os.close(reader)


def test_gzip_counts_by_its_unpacked_size(tmp_path, monkeypatch):
    path = write(tmp_path, "a.csv.GZ", gzip.compress(b"id,text\n1," + b"x" * 1000))
    assert read_texts(path) == ["x" * 1000]
    monkeypatch.setattr("oscar_kv.texts.documents.MAX_BYTES", 500)
    with pytest.raises(OscarError, match="larger than"):
        read_texts(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize(
    "text", ["😀" * 9000, "a" + "中文" * 5000, "{[(<!?#>)]}" * 900, "\x1b[1mBold\x1b[0m", "x" * 9000 + "é"]
)
def test_odd_text_is_not_taken_for_another_encoding(tmp_path, encoding, text):
    assert read_prompt(write(tmp_path, "a.txt", text.encode(encoding))) == text


def test_a_large_csv_file_costs_little_more_than_its_text(tmp_path, monkeypatch):
    monkeypatch.setattr("oscar_kv.texts.documents.MAX_BYTES", 2**21)  # as much is reserved for reading
    path = write(tmp_path, "a.csv", "id,text,notes\n" + f"1,{'word ' * 20},none\n" * 10_000)
    read_texts(write(tmp_path, "b.csv", "text\nImports are not counted."))
    tracemalloc.start()
    count, peak = len(read_texts(path)), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 10_000 and peak < 4 * path.stat().st_size


def test_csv_cells(tmp_path):
    assert read_texts(write(tmp_path, "long.csv", "text\n" + "x" * 200_000)) == ["x" * 200_000]
    assert read_texts(write(tmp_path, "bare.csv", "text\nOne, two\nThree, four\n")) == ["One, two", "Three, four"]
    assert read_texts(write(tmp_path, "spaced.csv", 'id, text\n1, "a, b"\n')) == ["a, b"]
    assert read_texts(write(tmp_path, "comma.csv", "Notes, if any;text\n;a, b\n")) == ["a, b"]
    assert read_texts(write(tmp_path, "tall.csv", '"Row\nnumber",text\n1,a\n')) == ["a"]
    assert read_texts(write(tmp_path, "indent.csv", "id,text\n1,  a\n")) == ["  a"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", "empty"),
        ("a.txt", "\ufeff \r\n\t", "empty"),
        ("a.json", "[]", "empty"),
        ("a.csv", "id,text\n", "empty"),
        ("a.txt", "one\ncafé".encode("cp1252"), "line 2: byte 0xe9 is not valid UTF-8"),
        ("a.txt", "cut short".encode("utf-16")[:-1], "not valid UTF-16"),
        ("a.bin", bytes(64), "binary"),
        ("a.txt", "one stray\0 NUL", "NUL bytes"),
        ("a.pdf", "%PDF-1.7", "a PDF"),
        ("a.jsonl.gz", b"\x1f\x8b\x08", "gzip"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b",}', "line 3, column .* not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"question": "b"}', "line 2 has no `text`.*only 'question'"),
        ("a.jsonl", '{"text": "a", "prompt": "b"}', "ambiguous: it has 'text', 'prompt'"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "ambiguous"),
        ("a.jsonl", '{"prompt": [101, 7592]}', "101 is not text"),
        ("a.jsonl", '{"text": "\\ud83d"}', "half of a character"),
        ("a.jsonl", '{"messages": ["hi"]}', "message 1 is not a chat message"),
        ("a.jsonl", '{"messages": [{"role": "robot", "content": "x"}]}', "unknown role 'robot'"),
        ("a.jsonl", '{"messages": [{"role": "user", "text": "x"}]}', "message 1"),
        ("a.json", '[{"role": "user", "content": [{"type": "image"}]}]', "not text"),
        ("a.json", "[" * 500_000, "nested too deeply"),
        ("a.csv", "question,answer\na,b\n", "no column named .*'question,answer'"),
        ("a.csv", "text,prompt\na,b\n", "line 2 is ambiguous"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c, d\n', "line 4 has 3 cells"),
        ("a.csv", "text,id,notes\nOne, two,7,\n", "line 2 has 4 cells"),
        ("a.csv", 'id,text\n1,"never closed\n2,b\n', "line 2 is not valid CSV"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_input_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(OscarError, match=message) as caught:
        read_texts(write(tmp_path, name, content))
    assert name in str(caught.value)
    assert "\n" not in str(caught.value)


def test_limits_and_missing_files(tmp_path, monkeypatch):
    with pytest.raises(OscarError, match="No such file"):
        read_texts(tmp_path / "absent.txt")
    with pytest.raises(OscarError, match="empty"):
        read_texts(tmp_path)
    os.truncate(write(tmp_path, "a.txt", ""), 2**40)  # sparse
    with pytest.raises(OscarError, match="larger than 64 MiB"):
        read_texts(tmp_path / "a.txt")
    write(tmp_path, "b.txt", "x")
    monkeypatch.setattr("oscar_kv.texts.documents.MAX_FILES", 1)
    with pytest.raises(OscarError, match="more than 1 files"):
        read_texts(tmp_path)


def test_too_short_a_text_is_refused(tmp_path):
    with pytest.raises(OscarError, match="tokens"):
        calibrate(tiny_model(), tiny_tokenizer(), read_texts(write(tmp_path, "a.txt", "Hello.")))


def test_the_default_text_is_long_varied_and_does_not_repeat():
    documents = default_texts()
    flat = [text if isinstance(text, str) else " ".join(m["content"] for m in text) for text in documents]
    assert sum(map(len, flat)) > 100_000
    assert {isinstance(text, str) for text in documents[:3]} == {True, False}
    scripts = {unicodedata.name(letter).split()[0] for letter in set("".join(flat)) if letter.isalpha()}
    assert scripts >= {"LATIN", "CJK", "CYRILLIC", "ARABIC", "DEVANAGARI", "HANGUL", "HIRAGANA"}
    words = " ".join(flat).split()
    phrases = [tuple(words[start : start + 8]) for start in range(len(words) - 7)]
    assert len(set(phrases)) > 0.995 * len(phrases)


@pytest.mark.parametrize("name", ["lines.jsonl", "list.json"])
def test_a_list_inside_each_record_is_no_wrapper(tmp_path, name):
    def saved(records):
        content = "\n".join(map(json.dumps, records)) if name == "lines.jsonl" else json.dumps(records)
        (tmp_path / name).write_text(content)
        return tmp_path / name

    with pytest.raises(OscarError, match="only 'context', 'answers'"):
        read_texts(saved([{"context": "A long passage.", "answers": [{"text": "Paris"}]}] * 2))
    chat = [{"role": "user", "content": "Hello"}]
    assert read_texts(saved([{"id": 1, "conversation": chat}] * 2)) == [chat, chat]
