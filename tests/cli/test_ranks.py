"""`trainer.ranks`, with which `run` starts the ranks itself."""

import signal
import subprocess

import psutil
import pytest

from tests.support import TOKENWIRE, read_rows, two_ranks_environment, weights_of

SETTINGS = ["algo={type='debug'}", "optim.schedule=constant", "batch={prompts=2, group_size=2}"]


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"prompt": "Anna, Ben, {name}"}}\n' for name in "ABCDEFG"))
    return [*SETTINGS, f"env.0={{type='dataset', path='{tmp_path}/rows.jsonl', eval_size=1}}"]


@pytest.fixture
def start(undecided, settings, tmp_path):
    def start(*overrides):
        options = [f"--set={each}" for each in (f"model={undecided}", "trainer.ranks=2", *settings, *overrides)]
        command = [*TOKENWIRE, "run", "quickstart", f"--out={tmp_path / 'out'}", "--resume", *options]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return psutil.Popen(command, env=two_ranks_environment(), **pipes)

    return start


def other_rank(process):
    assert any(line.startswith("step") for line in process.stdout), process.stderr.read()
    (rank,) = [child for child in process.children() if "tokenwire.learner" in child.cmdline()]
    return rank


async def test_run_on_two_ranks_is_stopped_resumed_and_ends_as_on_one(start, run, undecided, settings, tmp_path):
    with start("steps=1000") as process:
        rank = other_rank(process)
        listening = [each for one in (process, rank) for each in one.net_connections() if each.status == "LISTEN"]
        assert {each.laddr.ip for each in listening} <= {"127.0.0.1", "::1"}
        process.send_signal(signal.SIGTERM)
        assert "is saved" in process.communicate(timeout=60)[0]
    assert not rank.is_running()
    stopped = read_rows(tmp_path / "out/metrics.jsonl")[-1]["step"]
    assert len(list((tmp_path / f"out/checkpoints/step-{stopped:06}").glob("*.safetensors"))) == 2

    with start(f"steps={stopped + 1}") as process:
        said, errors = process.communicate(timeout=300)
    assert (process.returncode, "on 2 ranks of" in said) == (0, True), errors
    alone = await run(undecided, *settings, f"steps={stopped + 1}")
    gap, moved = (weights_of(tmp_path / "out/model") - weights_of(each) for each in (alone / "model", undecided))
    assert gap.abs().max() < 1e-5 < moved.abs().median()


def test_rank_that_dies_ends_the_run_with_its_name(start):
    with start("steps=1000") as process:
        other_rank(process).kill()
        _, errors = process.communicate(timeout=120)
    assert (process.returncode, "Traceback" in errors) == (1, False), errors
    assert "error: Rank 1 has ended, with exit code -9" in errors


def test_no_rank_outlives_a_killed_run(start):
    with start("steps=1000") as process:
        rank = other_rank(process)
        process.kill()
    psutil.wait_procs([rank], timeout=20)
    assert not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE
