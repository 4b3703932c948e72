"""The command as a user runs it: real processes, on a tiny model."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import suppress
from statistics import fmean

import psutil
import pytest
import transformers

from tests.support import TOKENWIRE, read_rows


def tokenwire(*arguments, **options):
    return subprocess.run([*TOKENWIRE, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)


def services_of(model):
    return [each for each in psutil.process_iter(["cmdline"]) if f"--model={model}" in (each.info["cmdline"] or [])]


@pytest.fixture
def recipe(tmp_path, undecided):
    shutil.copytree(undecided, tmp_path / "start")
    path = tmp_path / "tiny.toml"
    path.write_text(
        'model = "start"\nsteps = 40\nsampling.max_tokens = 8\noptim.lr = 3e-4\nenv = [{type = "reverse"}]\n'
    )
    return path


def test_run_trains_through_real_processes(recipe, tmp_path):
    result = tokenwire("run", recipe, cwd=tmp_path, env=os.environ | {"TOKENWIRE_API_KEY": "hunter2"})
    assert result.returncode == 0, result.stderr
    assert not services_of(tmp_path / "start")
    assert "step 40/40" in result.stdout
    assert "the render service chose chatml" in result.stdout
    (out,) = (tmp_path / "runs").iterdir()
    assert json.loads((out / "run.json").read_text())["format"] == 1
    assert json.loads((out / "recipe.json").read_text())["renderer"]["name"] == "chatml"
    assert not any(b"hunter2" in path.read_bytes() for path in out.rglob("*") if path.is_file())

    metrics = read_rows(out / "metrics.jsonl")
    assert [(row["step"], row["policy_version"]) for row in metrics] == [(n, n - 1) for n in range(1, 41)]
    assert max(row["mismatch_kl"] for row in metrics) < 1e-8
    before, after = read_rows(out / "eval.jsonl")
    assert (before["step"], after["step"], after["n"]) == (0, 40, 96)
    assert after["reward"] > before["reward"] + 0.2

    rows = [row for row in read_rows(out / "samples.jsonl") if (row["split"], row["step"]) == ("eval", 40)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "model", padding_side="left")
    prompts = [row["prompt"] for row in rows]
    inputs = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
    ids = transformers.AutoModelForCausalLM.from_pretrained(out / "model").generate(**inputs, max_new_tokens=8)
    replies = tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    assert fmean(reply == row["answer"] for reply, row in zip(replies, rows, strict=True)) == after["reward"]
    assert len({path.stat().st_mode for path in (out / "model").iterdir()}) == 1


@pytest.fixture
def start(recipe, tmp_path):
    """Starts an endless run, and returns it once it has printed a line that begins so."""
    command = [*TOKENWIRE, "run", recipe, "--set=steps=100000", f"--out={tmp_path / 'out'}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with psutil.Popen(command, start_new_session=True, **pipes) as process:

        def until(beginning):
            assert any(line.startswith(beginning) for line in process.stdout), process.stderr.read()
            return process

        yield until
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.mark.parametrize(
    ("moment", "number"), [("step", signal.SIGINT), ("step", signal.SIGTERM), ("training", signal.SIGINT)]
)
def test_interrupted_run_stops_its_services(start, tmp_path, moment, number):
    process = start(moment)
    os.killpg(process.pid, number)
    _, errors = process.communicate(timeout=60)
    assert (process.returncode, errors) == (128 + number, f"stopped by {number.name}\n")
    assert not services_of(tmp_path / "start")


def test_services_do_not_outlive_a_killed_launcher(start, tmp_path):
    process = start("step")
    services = services_of(tmp_path / "start")
    assert len(services) == 2
    process.kill()
    psutil.wait_procs(services, timeout=10)
    assert not services_of(tmp_path / "start")


def test_service_that_dies_mid_run_is_reported_with_its_log(start, tmp_path):
    process = start("step")
    (policy,) = [child for child in process.children() if "policy" in child.cmdline()]
    policy.kill()
    _, errors = process.communicate(timeout=60)
    assert process.returncode == 1
    assert "The policy service has died, with exit code -9" in errors
    assert "| tokenwire policy is ready" in errors
    assert not services_of(tmp_path / "start")


def test_service_that_fails_to_start_is_reported_with_its_log(recipe, tmp_path):
    (tmp_path / "start/model.safetensors").write_bytes(b"not weights")
    result = tokenwire("run", recipe, "--out", tmp_path / "out")
    assert result.returncode == 2
    assert "The policy service failed to start" in result.stderr
    assert f"| error: The model in {tmp_path / 'start'} cannot be loaded" in result.stderr
    assert "Traceback" not in result.stderr
    assert not services_of(tmp_path / "start")


def test_earlier_run_is_never_overwritten(recipe, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/metrics.jsonl").write_text("precious")
    result = tokenwire("run", recipe, "--out", tmp_path / "out")
    assert (result.returncode, "never overwrites" in result.stderr) == (2, True)
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["precious"]


def test_train_uses_the_services_in_the_recipe(recipe, tmp_path, render_url, policy_url):
    urls = [f"--set=render.url={render_url}", f"--set=policy.urls=['{policy_url}']"]
    result = tokenwire("train", recipe, "--set=steps=2", *urls, "--out", tmp_path / "out")
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "out/model/model.safetensors").is_file()
    assert not (tmp_path / "out/logs").exists()


def test_run_starts_a_teacher_once_and_reads_the_users_files_beside_the_recipe(tmp_path, tiny):
    recipe = shutil.copytree(tiny, tmp_path / "start").with_name("tiny.toml")
    (tmp_path / "rows.csv").write_text("Prompt;Limit\n" + "".join(f"Anna {n};{n}\n" for n in range(10)))
    (tmp_path / "mine.py").write_text(
        "def short(completions, limit):\n"
        "    return [1 / 0 if most == '3' else len(text) for text, most in zip(completions, limit)]\n"
    )
    recipe.write_text(
        f'model = "{tiny}"\nsteps = 2\nbatch = {{prompts = 18, group_size = 1}}\nsampling.max_tokens = 4\n'
        + "".join(
            f'[[env]]\nname = "{algo}"\ntype = "dataset"\npath = "rows.csv"\nreward = "mine:short"\neval_size = 0\n'
            f'algo = {{type = "{algo}", teacher = {{name = "start"}}}}\n'
            for algo in ("opd", "sft")
        )
    )
    result = tokenwire("run", recipe, "--out", tmp_path / "out")
    assert result.returncode == 0, result.stderr
    assert not services_of(tmp_path / "start")
    assert sorted(path.stem for path in (tmp_path / "out/logs").iterdir()) == ["policy", "render", "teacher"]
    assert result.stdout.count("warning: opd dropped a rollout at rows.csv, line 5: The reward short") == 1
    assert "ZeroDivisionError" in result.stdout
    metrics = read_rows(tmp_path / "out/metrics.jsonl")
    assert 2 <= sum(row["dropped"].get("reward", 0) for row in metrics) <= 4
    assert all(abs(row["teacher_kl"]) < 1 and row["grad_norm"] > 0 for row in metrics)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run quickstart --set env.0={type='dataset',path='absent.csv'}", "absent.csv"),
        ("run reverse-opd --set algo.teacher.api_key_var=ABSENT", "ABSENT, which is not set"),
        ("run quickstart --set optim.lrr=1", "optim.lrr is not a known key"),
        ("run quickstart --set renderer.enable_thinking=false", "renderer.enable_thinking is not an option of chatml"),
        ("run quickstart --set model=./absent", "neither a folder nor a hub name"),
        ("check quikstart", "Did you mean quickstart?"),
        ("train quickstart", "lacks render.url and policy.urls"),
        ("serve render --model m --renderer auto", "renderer.name cannot be 'auto'"),
        ("serve render --model ./absent --port 0", "neither a folder nor a hub name"),
        ("serve teacher --model m --engine vllm", "TOKENWIRE_VLLM names absent, which is not a command"),
        ("run quickstart --set policy.engine=vllm", "TOKENWIRE_VLLM names absent"),
        ("serve teacher --model m -- --seed=1", "--seed=1 is for vLLM, but the engine is embedded"),
        ("serve policy --model m --host 0.0.0.0", "Set TOKENWIRE_API_KEY"),
        ("serve teacher --model m --host 0.0.0.0", "Set TOKENWIRE_API_KEY"),
        ("serve render --model m --host 0.0.0.0", "Set TOKENWIRE_API_KEY"),
    ],
)
def test_bad_input_exits_2_before_torch_is_imported(tmp_path, arguments, message):
    settings = {"PYTHONPROFILEIMPORTTIME": "1", "TOKENWIRE_VLLM": "absent", "CUDA_VISIBLE_DEVICES": ""}
    result = tokenwire(*arguments.split(), cwd=tmp_path, env=os.environ | settings)
    assert result.returncode == 2
    assert message in result.stderr
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert "torch" not in imported
    assert "Traceback" not in result.stderr
    assert not any(tmp_path.iterdir())


def test_check_prints_the_resolved_recipe_as_valid_json_on_an_ascii_terminal():
    result = tokenwire("check", "quickstart", "--set=env.0.name=Zoë", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    resolved = json.loads(result.stdout)
    assert (resolved["env"][0]["name"], resolved["loss"]["eps"]) == ("Zoë", 0.3)
