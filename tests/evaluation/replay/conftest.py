import json
import types

import pytest
import typer
from typer.testing import CliRunner

from oscar_eval.cli import replay as command
from oscar_kv.errors import OscarError
from tests.evaluation.tasks.conftest import _quick_and_contained  # noqa: F401


@pytest.fixture
def run_replay():
    """Run the command in this process. The result has `status`, `error` (the message or ""), and `report`."""
    app = typer.Typer()
    command.register(app)

    def run(*arguments, as_json=True):
        result = CliRunner().invoke(app, [*map(str, arguments), *["--json"] * as_json])
        if not isinstance(result.exception, OscarError | SystemExit | None):
            raise result.exception
        report = json.loads(result.stdout) if as_json and result.stdout else None
        return types.SimpleNamespace(
            status=result.exit_code,
            error=str(result.exception) if isinstance(result.exception, OscarError) else "",
            report=report,
            found=report and report["comparisons"][0],
            stdout=result.stdout,
            stderr=result.stderr,
        )

    return run
