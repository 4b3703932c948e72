"""The built wheel, installed away from the checkout with only the `render` extra."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

pytestmark = pytest.mark.skipif(not os.environ.get("TOKENWIRE_TEST_ALL"), reason="set TOKENWIRE_TEST_ALL to install")


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    home = tmp_path_factory.mktemp("install")
    subprocess.run([sys.executable, "-m", "build", "--outdir", home, ROOT], check=True)
    subprocess.run([sys.executable, "-m", "venv", home / "venv"], check=True)
    (wheel,) = home.glob("*.whl")
    subprocess.run([home / "venv/bin/pip", "install", "-c", ROOT / "constraints.txt", f"{wheel}[render]"], check=True)
    return home / "venv/bin"


def test_render_service_answers_the_readmes_curl_lines_without_torch(scripts, tmp_path):
    assert not re.search("torch|transformers", subprocess.check_output([scripts / "pip", "freeze"], text=True))
    readme = (ROOT / "README.md").read_text()
    examples = re.findall(r"^\$ (curl .*)\n(.*)", readme, re.MULTILINE)
    assert len(examples) >= 2
    command = re.search(r"^tokenwire (serve render .*)", readme, re.MULTILINE)[1].split()
    with subprocess.Popen([scripts / "tokenwire", *command, "--port=0"], stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(line for line in server.stderr if "listening" in line).split("//")[1].strip()
            for curl, shown in examples:
                line = curl.replace("localhost:8000", address)
                assert subprocess.check_output(line, shell=True, text=True, cwd=tmp_path, timeout=300) == shown
        finally:
            server.terminate()


def test_built_in_recipe_ships_and_a_run_names_the_extra_that_it_lacks(scripts, tmp_path):
    result = subprocess.run([scripts / "tokenwire", "run", "quickstart"], capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 2
    assert "needs the `local` extra (missing: torch, transformers, peft, pyarrow)" in result.stderr
