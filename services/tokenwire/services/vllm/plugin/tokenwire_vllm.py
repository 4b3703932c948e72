"""What runs inside vLLM, named by its `--middleware` and `--worker-extension-cls` flags.

vLLM finds this file through PYTHONPATH, in an environment that need not have tokenwire. So it imports only what vLLM
itself depends on.
"""

import json
import mmap
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

_ROUTE = "/tokenwire"


class Control:
    """The service's private route. Its token keeps out the requests that the service only passes on."""

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._token = app, os.environ["TOKENWIRE_VLLM_TOKEN"].encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        token = dict(scope.get("headers", ())).get(b"x-tokenwire-token", b"")
        if scope.get("path") != _ROUTE or not secrets.compare_digest(token, self._token):
            await self._app(scope, receive, send)
            return
        try:
            response = JSONResponse(await _answer(scope["app"].state, Request(scope, receive)))
        except Exception as error:
            response = JSONResponse({"error": {"message": repr(error)}}, 500)
        await response(scope, receive, send)


async def _answer(state: Any, request: Request) -> dict[str, Any]:
    if request.method == "GET":
        return _describe(state.engine_client.model_config)
    action: Any = {"POST": _load, "PUT": _add_adapter, "DELETE": _drop_adapter}[request.method]
    return dict(await action(state, **await request.json()))


def _describe(config: Any) -> dict[str, Any]:
    return {
        "dtype": str(config.dtype).removeprefix("torch."),
        "context": config.max_model_len,
        "quantization": config.quantization,
        "sampling_mask": config.return_sampling_mask,
        "tied": _is_tied(config),
    }


def _is_tied(config: Any) -> bool:
    return bool(getattr(config.hf_text_config, "tie_word_embeddings", False))


async def _load(state: Any, version: str) -> dict[str, Any]:
    """After a failure the engine stays paused, since it may hold half of each model."""
    engine, started = state.engine_client, time.perf_counter()
    # Neither a reload nor a new version clears the prefix cache.
    await engine.pause_generation(mode="keep", clear_cache=True)
    taken = await engine.collective_rpc("load_tokenwire_weights")
    await engine.update_weight_version(version)
    await engine.resume_generation()
    pause = time.perf_counter() - started
    return {"version": await engine.get_weight_version(), "tensors": taken, "pause_seconds": pause}


async def _add_adapter(state: Any, name: str, number: int) -> dict[str, Any]:
    """vLLM's own routes for this take any path from any request, so they stay off."""
    from vllm.lora.request import LoRARequest  # type: ignore[import-not-found]

    folder = Path(os.environ["TOKENWIRE_VLLM_LAYOUT"]).with_name(name)
    adapter, started = LoRARequest(lora_name=name, lora_int_id=number, lora_path=str(folder)), time.perf_counter()
    if not await state.engine_client.add_lora(adapter):
        raise RuntimeError(f"The workers did not take {name}.")
    state.openai_serving_models.lora_requests[name] = adapter
    return {"pause_seconds": time.perf_counter() - started}


async def _drop_adapter(state: Any, name: str, number: int) -> dict[str, Any]:
    del state.openai_serving_models.lora_requests[name]
    await state.engine_client.remove_lora(number)
    return {}


class Worker:
    """Mixed into each of vLLM's workers."""

    def load_tokenwire_weights(self: Any) -> int:
        """Returns how many of the staged tensors the model took."""
        import torch

        layout = json.loads(Path(os.environ["TOKENWIRE_VLLM_LAYOUT"]).read_bytes())
        with Path(layout["path"]).open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)  # shares its pages, and cannot write back
        modules = self.get_model().named_modules(remove_duplicate=False)
        head = _is_tied(self.model_config) and any(name == "lm_head" for name, _ in modules)
        taken = 0

        def tensors() -> Iterator[tuple[str, Any]]:
            nonlocal taken
            for name, (offset, size, shape) in layout["tensors"].items():
                data = torch.frombuffer(memory, dtype=torch.uint8, count=size, offset=offset)
                tensor = data.view(self.model_config.dtype).view(shape)
                taken += 1
                yield name, tensor
                if head and name.endswith("embed_tokens.weight"):
                    yield "lm_head.weight", tensor  # vLLM may keep a packed copy of a tied head

        self.reload_weights(weights_iterator=tensors())
        return taken
