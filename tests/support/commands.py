"""Helpers that run the command line in the test's process."""

from typer.testing import CliRunner

from skymuse.analysis.cli import app


def run_command(*arguments):
    """Return the result of `skymuse ARGUMENT...`, with its exit code and output."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def run_expecting_success(*arguments):
    """Assert that the command exits with status 0, and return its stdout."""
    invocation = run_command(*arguments)
    assert invocation.exit_code == 0, invocation.stderr
    return invocation.stdout


def run_expecting_error(*arguments):
    """Assert that the command exits with status 1, and return the last line of its stderr."""
    invocation = run_command(*arguments)
    assert invocation.exit_code == 1, invocation.output
    return invocation.stderr.splitlines()[-1]
