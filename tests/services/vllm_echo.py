"""Stands in for `vllm serve`, with the real plugin in front. It answers a request for tokens with that request."""

import sys
from types import SimpleNamespace

import uvicorn
from fastapi import FastAPI
from tokenwire_vllm import Control

app = FastAPI()
app.add_middleware(Control)
app.state.engine_client = SimpleNamespace(
    vllm_config=SimpleNamespace(scheduler_config=SimpleNamespace(max_num_seqs=256)),
    model_config=SimpleNamespace(
        dtype="torch.float32",
        max_model_len=256,
        quantization=None,
        hf_text_config=None,
        word_embeddings_untied_by_checkpoint=False,
        return_sampling_mask="--return-sampling-mask" in sys.argv,
    ),
)


@app.post("/inference/v1/generate")
def echo(request: dict) -> dict:
    return request


socket = next(flag.removeprefix("--uds=") for flag in sys.argv if flag.startswith("--uds="))
uvicorn.run(app, uds=socket, log_level="warning")
