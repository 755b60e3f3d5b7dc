import json

import pytest


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_json(run_cli):
    """Run a command with --json, and return the object that it prints among its log lines."""

    def run(*arguments):
        output = run_cli(*arguments, "--json")
        return json.JSONDecoder().raw_decode(output, output.index("{"))[0]

    return run
