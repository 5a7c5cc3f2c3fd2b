import json
import os
import types

import pytest
import typer
from typer.testing import CliRunner

from oscar_eval.cli import eval as command
from oscar_eval.tasks.sandbox import Sandbox
from oscar_kv.errors import OscarError


@pytest.fixture(scope="session")
def sandbox():
    try:
        return Sandbox.find()
    except OscarError as error:
        reason = f"{error.__cause__ or error}: run `sudo apt-get install bubblewrap`, and allow user namespaces"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


@pytest.fixture(autouse=True)
def _quick_and_contained(monkeypatch, tmp_path):
    monkeypatch.setattr("openai._base_client.MAX_RETRY_DELAY", 0.001)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_eval():
    """Run the command in this process. The result has `error`, the one-line message or "", and `report`."""
    app = typer.Typer()
    command.register(app)

    def run(*arguments, as_json=True):
        result = CliRunner().invoke(app, [*map(str, arguments), *["--json"] * as_json])
        if result.exception and not isinstance(result.exception, OscarError):
            raise result.exception
        report = json.loads(result.stdout) if as_json and result.stdout else None
        return types.SimpleNamespace(
            error=str(result.exception or ""), report=report, stdout=result.stdout, stderr=result.stderr
        )

    return run
