import shlex

from typer.testing import CliRunner

from oscar_kv.cli import build_app


def run(line):
    """The standard output of `oscar-kv LINE`. An `OscarError` is raised, not printed."""
    result = CliRunner().invoke(build_app(), shlex.split(line), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout
