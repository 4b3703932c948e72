"""`tokenwire train` against real policy processes that are killed."""

import subprocess
from contextlib import ExitStack

import httpx
import pytest

from tests.support import TOKENWIRE, model_server, read_rows


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def train(stack, undecided, render_url, tmp_path):
    def train(urls, *settings, out="out"):
        settings = [
            f"model={undecided}",
            f"render.url={render_url}",
            f"policy.urls={urls}",
            "batch.prompts=4",
            *settings,
        ]
        command = [
            *TOKENWIRE,
            "train",
            "quickstart",
            *(f"--set={each}" for each in settings),
            f"--out={tmp_path / out}",
        ]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = stack.enter_context(subprocess.Popen(command, **pipes))
        stack.callback(process.kill)
        return process

    return train


@pytest.fixture
def serve(stack, undecided):
    def serve(url=None, wait=False):
        port = url and httpx.URL(url).port
        return stack.enter_context(model_server("policy", undecided, port=port, wait=wait))

    return serve


def until(process, text):
    seen = []
    for line in process.stdout:
        seen.append(line)
        if text in line:
            return
    pytest.fail(f"no {text!r} in:\n{''.join(seen[-20:])}")


def sound(rows):
    assert [(row["step"], row["policy_version"]) for row in rows] == [(n, n - 1) for n in range(1, len(rows) + 1)]
    assert max(row["mismatch_kl"] for row in rows) < 1e-8
    return rows


def test_one_of_two_replicas_is_killed_and_restarted_at_no_cost(train, serve, tmp_path):
    (first, first_url), (second, second_url) = serve(wait=True), serve(wait=True)
    trainer = train([first_url, second_url], "steps=100000", "optim.lr=3e-4")
    until(trainer, "     3/")
    first.kill()
    until(trainer, "left out")
    until(trainer, "step")
    serve(first_url)
    until(trainer, f"{first_url} is in sync")
    for _ in range(3):
        until(trainer, "step")
    second.kill()  # from here on, only the restarted one can sample
    until(trainer, "left out")
    for _ in range(3):
        until(trainer, "step")
    trainer.kill()
    replicas = [row["replicas"] for row in sound(read_rows(tmp_path / "out/metrics.jsonl"))]
    assert [count for count, before in zip(replicas, [0, *replicas], strict=False) if count != before] == [2, 1, 2, 1]


def test_restart_of_the_only_policy_changes_nothing_in_the_run(train, serve, tmp_path):
    policy, url = serve()
    disturbed = train([url], "steps=8", "optim.lr=3e-4")
    until(disturbed, "step 3/")
    policy.kill()
    policy.wait()
    serve(url)
    until(disturbed, "is in sync")
    until(disturbed, "the trained model")
    until(train([url], "steps=8", "optim.lr=3e-4", out="calm"), "the trained model")
    assert len(sound(read_rows(tmp_path / "out/metrics.jsonl"))) == 8
    calm, restarted = (
        [row["completion"] for row in read_rows(tmp_path / out / "samples.jsonl")] for out in ("calm", "out")
    )
    assert restarted == calm


def test_second_trainer_is_refused_while_the_first_lives_and_let_in_once_it_is_killed(train, serve):
    _, url = serve()
    first = train([url], "steps=100000", "batch.group_size=32")
    until(first, "step")
    second = train([url], "steps=1", out="second")
    until(second, "is training on this server")
    assert second.wait(60) == 1
    assert first.poll() is None
    first.kill()
    until(train([url], "steps=1", out="third"), "the trained model")
