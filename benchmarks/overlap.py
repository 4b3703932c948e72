"""Shows that an asynchronous step takes about the longer of sampling and training, not their sum.

    python benchmarks/overlap.py [MAX_OFF_POLICY_STEPS]...

On a small machine a real policy and the trainer would compete for the cores. So the model is tiny and random, each
process has one thread, and the policy sleeps for each token, as if it waited for an accelerator of its own.
"""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from quickstart import rows
from render import started
from tokenwire.services.embedded import create_app

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SECONDS_PER_TOKEN = 0.5
RECIPE = """
steps = 8
renderer.name = "chatml"
algo.type = "debug"
sampling.max_tokens = 4
env = [{ type = "dataset", path = "prompts.jsonl", eval_size = 0 }]

[batch]
prompts = 1
group_size = 8
micro_batch_tokens = 1  # the trainer runs a prompt for each sample, and the policy only once
"""


def slowed(app: ASGIApp) -> ASGIApp:
    async def slow(scope: Scope, receive: Receive, send: Send) -> None:
        body = bytearray()

        async def receive_late() -> Message:
            message = await receive()
            body.extend(message.get("body", b""))
            if message["type"] == "http.request" and not message.get("more_body"):
                params = json.loads(body)["sampling_params"]
                if not params.get("ignore_eos"):  # the checks at start-up set it, and would add half a minute
                    await asyncio.sleep(SECONDS_PER_TOKEN * params["max_tokens"])
            return message

        await app(scope, receive_late if scope.get("path") == "/inference/v1/generate" else receive, send)

    return slow


def prepare(folder: Path) -> None:
    import torch
    from huggingface_hub import hf_hub_download
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes: dict[str, Any] = {"hidden_size": 64, "intermediate_size": 512, "num_hidden_layers": 4}
    config = LlamaConfig(vocab_size=49152, num_attention_heads=2, initializer_range=0.2, **sizes)
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder / "model")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(TOKENIZER, name), folder / "model" / name)
    lines = (json.dumps({"prompt": f"Say {number}. " * 24}) for number in range(10))
    (folder / "prompts.jsonl").write_text("\n".join(lines), encoding="utf-8")
    (folder / "recipe.toml").write_text(RECIPE, encoding="utf-8")


def run(folder: Path, lag: int) -> list[dict[str, Any]]:
    """The steps after the first, which has nothing to overlap with."""
    model, out = folder / "model", folder / f"run-{lag}"
    with started(__file__, "serve", str(model)) as server:
        settings = [f"model={model}", f"policy.urls=['{server.http.base_url}']", f"max_off_policy_steps={lag}"]
        command = ["run", str(folder / "recipe.toml"), *(f"--set={each}" for each in settings), f"--out={out}"]
        subprocess.run([sys.executable, "-m", "tokenwire.cli", *command], check=True, stdout=sys.stderr)
    return rows(out / "metrics.jsonl")[1:]


def main(lags: list[int]) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        prepare(Path(scratch))
        runs = {lag: run(Path(scratch), lag) for lag in sorted({0, *lags})}
    sampling = fmean(row["rollout_seconds"] for row in runs[0])
    training = fmean(row["train_seconds"] + row["push_seconds"] for row in runs[0])
    table = {
        "sampling": sampling,
        "train + push": training,
        "their sum": sampling + training,
        "their maximum": max(sampling, training),
    }
    for lag, steps in runs.items():
        table[f"a step with `max_off_policy_steps = {lag}`"] = fmean(row["seconds"] for row in steps)
    print("| | mean seconds |\n|---|---|")
    for name, seconds in table.items():
        print(f"| {name} | {seconds:.2f} |")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["serve", model, port]:
            uvicorn.run(slowed(create_app(model)), port=int(port.removeprefix("--port=")), timeout_keep_alive=75)
        case lags:
            main([int(lag) for lag in lags] or [1])
