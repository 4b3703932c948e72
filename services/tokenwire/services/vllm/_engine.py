"""A running vLLM, as the service's routes see it."""

import asyncio
import json
import logging
import secrets
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import httpx
from fastapi import Response

from tokenwire.clients._connections import Connections
from tokenwire.core import InputError, LoraConfig, ServiceError, TensorSpec
from tokenwire.core._engines import SAFETENSORS_DTYPES, Dtype
from tokenwire.core._generate_api import GenerateRequest
from tokenwire.core._weights_api import WeightsVersion
from tokenwire.models._files import fetch, tensor_shapes
from tokenwire.services._errors import RefusalError
from tokenwire.services._hardware import gpus, vllm_command
from tokenwire.services._staging import Staging
from tokenwire.services.vllm._adapters import Adapters
from tokenwire.services.vllm._command import arguments, environment
from tokenwire.services.vllm._lora import stamped
from tokenwire.services.vllm._mask import for_masking_vllm
from tokenwire.services.vllm._process import VllmProcess

log = logging.getLogger(__name__)

_URL = "http://vllm"
_MOST_IN_FLIGHT = 4096
_LOAD_SECONDS = 1800


class VllmEngine:
    """Returns once vLLM answers. `fail` is called if it dies, or can no longer be trusted."""

    staging: Staging

    def __init__(
        self,
        model: str,
        process: VllmProcess,
        dtype: Dtype,
        flags: Sequence[str],
        *,
        frozen: bool,
        lora: LoraConfig | None,
        fail: Callable[[Exception], None],
    ) -> None:
        folder, socket, layout = fetch(model, weights=True), process.home / "socket", process.home / "layout.json"
        self._model, self._fail, token = model, fail, secrets.token_hex()
        self._private = {"x-tokenwire-token": token}
        shapes = {} if frozen else tensor_shapes(folder)
        if lora:
            shapes = lora.shapes(shapes)
        command = [*vllm_command(), *arguments(model, folder, socket, dtype, flags, gpu=bool(gpus()))]
        log.info("Starting %s", subprocess.list2cmdline(command[: len(command) - len(flags)]))  # theirs may be secret
        vllm = process.start(command, environment(token, layout))
        facts = self._wait_for(vllm, socket)
        threading.Thread(target=lambda: fail(_ended(vllm.wait())), daemon=True).start()

        self.context: int = facts["context"]
        self._masks: bool = facts["sampling_mask"]  # vLLM's word, since its flags have many spellings
        self.served = WeightsVersion(version="default", digest=None)

        def connect(limits: httpx.Limits) -> httpx.AsyncClient:
            transport = httpx.AsyncHTTPTransport(uds=str(socket), limits=limits, verify=False)
            return httpx.AsyncClient(base_url=_URL, transport=transport, timeout=None, trust_env=False)

        # Apart, so that a commit never waits for the requests that it has paused.
        self.connections, self._control = Connections(_MOST_IN_FLIGHT, connect), Connections(8, connect)
        self.adapters = Adapters(lora, process.home, self._tell) if lora else None
        if not frozen:
            self._prepare_staging(shapes, facts, layout)

    async def generate(self, request: GenerateRequest) -> Response:
        if self._masks:
            request = for_masking_vllm(request)
        async with self.adapters.use() if self.adapters else nullcontext() as adapter:
            body = request.model_dump() | ({"model": adapter.name} if adapter else {})
            reply = await self._ask(self.connections, "POST", "/inference/v1/generate", json=body)
        return stamped(reply, self._model, adapter) if adapter else reply

    async def detokenize(self, ids: list[int]) -> Response:
        return await self._ask(self._control, "POST", "/detokenize", json={"tokens": ids})

    async def metrics(self) -> bytes:
        with suppress(RefusalError):
            lines = bytes((await self._ask(self._control, "GET", "/metrics", timeout=5)).body).splitlines(keepends=True)
            # That gauge has new series for every adapter, and never drops one.
            return b"".join(line for line in lines if b"vllm:" in line[:12] and b"vllm:lora_requests_info" not in line)
        return b""

    async def load(self, version: str) -> float:
        try:
            return await (self._add(self.adapters, version) if self.adapters else self._reload(version))
        except RefusalError as error:
            # A failed reload ruins the model, and only a new process is sure to be sound.
            failure = ServiceError(f"vLLM failed to load version {version}, so this server stops. {error.detail}")
            self._fail(failure)
            raise RefusalError(500, str(failure)) from None

    async def _add(self, adapters: Adapters, version: str) -> float:
        digest = await asyncio.to_thread(self.staging.weights.digest)
        pause = await adapters.add(version, self.staging.weights)
        self.served = WeightsVersion(version=version, digest=digest)
        return pause

    async def _reload(self, version: str) -> float:
        reply = await self._tell("POST", {"version": version})
        if set(reply["tensors"]) != {len(self.staging.specs)}:
            raise RefusalError(500, f"Its workers took {reply['tensors']} of {len(self.staging.specs)} tensors.")
        digest = await asyncio.to_thread(self.staging.weights.digest)
        self.served = WeightsVersion(version=reply["version"], digest=digest)
        return float(reply["pause_seconds"])

    async def _tell(self, method: str, body: dict[str, Any]) -> Any:
        """Calls the plugin."""
        options = {"json": body, "headers": self._private, "timeout": _LOAD_SECONDS}
        reply = json.loads(bytes((await self._ask(self._control, method, "/tokenwire", **options)).body))
        if "error" in reply:
            raise RefusalError(500, reply["error"]["message"])
        return reply

    async def _ask(self, connections: Connections, method: str, path: str, **options: Any) -> Response:
        try:
            async with connections.take() as http:
                reply = await http.request(method, path, **options)
        except httpx.TransportError as error:
            raise no_answer(error) from None
        return Response(reply.content, reply.status_code, media_type=reply.headers.get("content-type"))

    def _wait_for(self, vllm: subprocess.Popen[bytes], socket: Path) -> dict[str, Any]:
        """Without a deadline of its own: whoever waits for /ready has one."""
        with httpx.Client(base_url=_URL, transport=httpx.HTTPTransport(uds=str(socket)), trust_env=False) as http:
            while (code := vllm.poll()) is None:
                with suppress(httpx.TransportError):
                    reply = http.get("/tokenwire", headers=self._private)
                    if not reply.is_success:
                        raise ServiceError(f"This vLLM does not work with tokenwire's plugin: {reply.text:.300}")
                    return dict(reply.json())
                time.sleep(0.2)
        raise _ended(code)

    def _prepare_staging(self, shapes: dict[str, list[int]], facts: dict[str, Any], layout: Path) -> None:
        if facts["quantization"]:
            raise InputError(f"A policy cannot be quantized ({facts['quantization']}): a push could not be exact.")
        if facts["tied"]:
            shapes.pop("lm_head.weight", None)
        dtype = SAFETENSORS_DTYPES[facts["dtype"]]
        # Sorted, so that a layer's tensors come together and vLLM holds only that layer twice.
        self.staging = Staging({name: TensorSpec(dtype=dtype, shape=shapes[name]) for name in sorted(shapes)})
        tensors = {
            name: (self.staging.offsets[name], spec.nbytes, spec.shape) for name, spec in self.staging.specs.items()
        }
        layout.write_text(json.dumps({"path": self.staging.path, "tensors": tensors}))


def no_answer(error: httpx.TransportError) -> RefusalError:
    return RefusalError(502, f"vLLM does not answer: {error!r}")


def _ended(code: int) -> Exception:
    """vLLM exits 2 on a flag that it does not know."""
    return (InputError if code == 2 else ServiceError)(f"vLLM has ended, with exit code {code}. Its log is above.")
