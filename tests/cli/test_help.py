import os
import subprocess
from importlib.metadata import version

import pytest

from tests.support import TOKENWIRE
from tokenwire.recipe._reader import BUILTINS


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--version", [f"tokenwire {version('tokenwire')}\n"]),
        ("--help", ["tokenwire run quickstart", "eval", "report"]),
        ("init --help", list(BUILTINS)),
        ("serve policy -h", ["--engine"]),
    ],
)
def test_help_imports_nothing_slow(arguments, words):
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    result = subprocess.run([*TOKENWIRE, *arguments.split()], capture_output=True, text=True, env=environment)
    assert (result.returncode, [word for word in words if word not in result.stdout]) == (0, [])
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert imported & {"typer", "pydantic", "httpx", "numpy", "torch", "renderers"} == {"typer"}
