"""What runs inside vLLM's API server, named by its `--middleware` flag.

vLLM finds this folder through PYTHONPATH, in an environment that need not have tokenwire. So it imports only what vLLM
itself depends on.
"""

import os
import secrets
import time
from pathlib import Path
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

_ROUTE = "/tokenwire"


class Control:
    """The service's private route. Its token keeps out the requests that the service only passes on."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._token = os.environ["TOKENWIRE_VLLM_TOKEN"].encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        token = dict(scope.get("headers", ())).get(b"x-tokenwire-token", b"")
        if scope.get("path") != _ROUTE or not secrets.compare_digest(token, self._token):
            await self._app(scope, receive, send)
            return
        try:
            arguments = await Request(scope, receive).json()
            action = _ACTIONS[arguments.pop("action")]
            response = JSONResponse(await action(scope["app"].state, **arguments))
        except Exception as error:
            response = JSONResponse({"error": {"message": repr(error)}}, 500)
        await response(scope, receive, send)


async def _describe(state: Any) -> dict[str, Any]:
    config = state.engine_client.model_config
    # vLLM unsets the config's flag where the checkpoint stores the head too, as Qwen3's do.
    tied = getattr(config.hf_text_config, "tie_word_embeddings", False) or config.word_embeddings_untied_by_checkpoint
    return {
        "dtype": str(config.dtype).removeprefix("torch."),
        "context": config.max_model_len,
        "max_sequences": state.engine_client.vllm_config.scheduler_config.max_num_seqs,
        "quantization": config.quantization,
        "sampling_mask": config.return_sampling_mask,
        "tied": bool(tied),
    }


async def _load(state: Any, version: str, delta: dict[str, Any]) -> dict[str, Any]:
    """After a failure the engine stays paused, since it may hold half of each model."""
    engine = state.engine_client
    started = time.perf_counter()
    # Neither a reload nor a new version clears the prefix cache.
    await engine.pause_generation(mode="keep", clear_cache=True)
    patched = await engine.collective_rpc("load_tokenwire_weights", args=(delta,))
    await engine.update_weight_version(version)
    await engine.resume_generation()
    pause = time.perf_counter() - started
    return {"version": await engine.get_weight_version(), "in_place": all(patched), "pause_seconds": pause}


async def _add_adapter(state: Any, name: str, number: int) -> dict[str, Any]:
    """vLLM's own routes for this take any path from any request, so they stay off."""
    from vllm.lora.request import LoRARequest  # type: ignore[import-not-found]

    folder = Path(os.environ["TOKENWIRE_VLLM_LAYOUT"]).with_name(name)
    adapter = LoRARequest(lora_name=name, lora_int_id=number, lora_path=str(folder))
    started = time.perf_counter()
    if not await state.engine_client.add_lora(adapter):
        raise RuntimeError(f"The workers did not take {name}.")
    state.openai_serving_models.lora_requests[name] = adapter
    return {"pause_seconds": time.perf_counter() - started}


async def _drop_adapter(state: Any, name: str, number: int) -> dict[str, Any]:
    del state.openai_serving_models.lora_requests[name]
    await state.engine_client.remove_lora(number)
    return {}


async def _sleep(state: Any) -> dict[str, Any]:
    """Level 1 parks the weights in host memory and drops the KV cache. Running requests wait, and are not lost."""
    engine = state.engine_client
    if not engine.model_config.enable_sleep_mode:
        return {"asleep": False, "freed_bytes": 0}
    before = await engine.collective_rpc("tokenwire_free_memory")
    await engine.sleep(level=1, mode="keep")
    after = await engine.collective_rpc("tokenwire_free_memory")
    return {"asleep": True, "freed_bytes": max(sum(after) - sum(before), 0)}


async def _wake(state: Any) -> dict[str, Any]:
    await state.engine_client.wake_up()
    return {}


_ACTIONS: dict[str, Any] = {
    "describe": _describe,
    "load": _load,
    "add_adapter": _add_adapter,
    "drop_adapter": _drop_adapter,
    "sleep": _sleep,
    "wake": _wake,
}
