"""Loopback servers and made-up problems."""

import base64
import contextlib
import json
import pickle
import re
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from oscar_eval.tasks.runners.identity import PAGES, PROBE


@contextlib.contextmanager
def serving(respond, port=0, identify=None):
    """Yield the URL of a server that answers with `respond(path, body, headers) -> (status, content, headers)`.

    The requests by which a run tells servers apart go to `identify`, which by default always says the same.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            handle = (identify or same_server) if self.path in PAGES or PROBE.encode() in body else respond
            status, content, headers = handle(self.path, json.loads(body or "null"), self.headers)
            if status is None:
                return  # hang up
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                for name, value in {"Content-Length": len(content), **headers}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else content)

        do_POST = do_HEAD = do_GET

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def completion(text, ending="stop", tokens=(400, 20), **message):
    body = {"choices": [{"message": {"content": text, **message}, "finish_reason": ending}]}
    return 200, body | ({"usage": {"prompt_tokens": tokens[0], "completion_tokens": tokens[1]}} if tokens else {}), {}


def same_server(path, *_):
    return (404, b"", {}) if path in PAGES else completion("Red")


def prompt_of(body):
    return body["messages"][0]["content"]


def right_choice(body):
    return "Answer: " + re.search(r"(?m)^([A-D])\) right", prompt_of(body))[1]


def question_number(body):
    return int(re.search(r"question (\d+)", prompt_of(body))[1])


def gpqa_rows(count):
    """Made up, in GPQA's real columns."""
    wrong = {f"Incorrect Answer {n}": f"wrong, by {n}" for n in (1, 2, 3)}
    return [
        {"Record ID": f"rec{n}", "Question": f'Made-up question {n}:\n"café", or tea?', "Correct Answer": "right"}
        | wrong
        for n in range(count)
    ]


HUMANEVAL_ROW = {
    "task_id": "Made/0",
    "prompt": 'import math\n\n\ndef half(x):\n    return x / 2\n\n\ndef root(x):\n    """Half of the root."""\n',
    "entry_point": "root",
    "test": "def check(candidate):\n    assert candidate(16) == 2\n    assert candidate(4) == 1\n",
}


def encoded(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


def lcb_row(kind, public, private, **columns):
    public, private = (
        json.dumps([{"input": given, "output": wanted, "testtype": kind} for given, wanted in tests])
        for tests in (public, private)
    )
    return {
        "question_id": kind,
        "question_content": "Add the numbers.",
        "starter_code": "class Solution:\n    def add(self, a: List[int], b: int):\n" if kind == "functional" else "",
        "contest_date": "2025-03-01T00:00:00",
        "public_test_cases": public,
        "private_test_cases": encoded(private),
        "metadata": '{"func_name": "add"}' if kind == "functional" else "{}",
    } | columns


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def saved(folder, rows, name="data.jsonl"):
    (folder / name).write_text(jsonl(rows))
    return folder / name


def events(folder, kind):
    lines = map(json.loads, (folder / "results.jsonl").read_text().splitlines())
    return [line for line in lines if line["event"] == kind]


def untimed(values):
    """A report or an event, without what depends on the clock."""
    return {name: value for name, value in values.items() if name not in ("speed", "asked_at", "answered_at")}


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
