"""Two ranks under torchrun, on gloo."""

import json
import signal
import subprocess

from tests.support import read_rows, torchrun, two_ranks_environment, weights_of


async def test_run_goes_from_one_rank_to_two_and_back_and_ends_as_an_unbroken_one(
    run, undecided, render_url, policy_url, tmp_path
):
    (tmp_path / "rows.json").write_text(json.dumps([{"prompt": f"Anna, Ben, {name}"} for name in "ABCDEFG"]))
    env = f"env.0={{type='dataset', path='{tmp_path}/rows.json', eval_size=1}}"
    settings = [env, "algo={type='debug'}", "optim.schedule=constant", "batch.prompts=2", "batch.group_size=2"]
    out = await run(undecided, *settings, "steps=2", "checkpoint.every=2")
    given = [*settings, f"model={undecided}", f"render.url={render_url}", f"policy.urls=['{policy_url}']"]

    def command(steps):
        options = [f"--set={each}" for each in (*given, f"steps={steps}")]
        return torchrun("tokenwire.cli", "train", "quickstart", "--resume", f"--out={out}", *options)

    with subprocess.Popen(command(1000), stdout=subprocess.PIPE, text=True, env=two_ranks_environment()) as process:
        assert any(line.startswith("step    4/") for line in process.stdout)
        process.send_signal(signal.SIGTERM)
        assert "is saved" in process.communicate(timeout=60)[0]
    stopped = read_rows(out / "metrics.jsonl")[-1]["step"]
    assert len(list((out / f"checkpoints/step-{stopped:06}").glob("*.safetensors"))) == 2

    await run(undecided, *settings, f"steps={stopped + 1}", resume=True)
    unbroken = await run(undecided, *settings, f"steps={stopped + 1}", out="unbroken")
    assert [row["step"] for row in read_rows(out / "metrics.jsonl")] == list(range(1, stopped + 2))
    gap, moved = (weights_of(out / "model") - weights_of(each) for each in (unbroken / "model", undecided))
    assert gap.abs().max() < 1e-5 < moved.abs().median()

    subprocess.run(command(stopped + 2), check=True, timeout=300, env=two_ranks_environment())
    assert read_rows(out / "eval.jsonl")[-1]["step"] == stopped + 2
    assert 0 < (weights_of(out / "model") - weights_of(unbroken / "model")).abs().max() < 1e-4
