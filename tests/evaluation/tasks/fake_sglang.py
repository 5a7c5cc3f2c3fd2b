"""Stands in for `sglang.launch_server`: it has a child, notes how it was started, and answers made-up questions."""

import json
import os
import subprocess
import sys
import threading

from tests.evaluation.tasks.helpers import completion, question_number, right_choice, serving


def respond(path, body, _):
    if path == "/health":
        return 200, b"", {}
    if "--die" in sys.argv and question_number(body) == 2:
        print("RuntimeError: made-up crash", flush=True)
        os._exit(3)
    return completion(right_choice(body))


if __name__ == "__main__":
    child = subprocess.Popen(["/bin/sh", "-c", "trap '' TERM; sleep 600"])
    settings = {name: value for name, value in os.environ.items() if "OSCAR" in name}
    with open("starts.jsonl", "a") as file:
        print(json.dumps({"pids": [os.getpid(), child.pid], "flags": sys.argv[1:], "settings": settings}), file=file)
    if "--refuse" in sys.argv:
        sys.exit("ValueError: made-up refusal")
    with serving(respond, int(sys.argv[sys.argv.index("--port") + 1])):
        threading.Event().wait(600)
