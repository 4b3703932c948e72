"""The service in front of vLLM."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack

import httpx
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CollectorRegistry
from pydantic_core import to_json
from starlette.routing import Match

from tokenwire.core import LoraConfig
from tokenwire.core._engines import Dtype, check_vllm_flags
from tokenwire.services._app import create_service
from tokenwire.services._body import read_body
from tokenwire.services._errors import RefusalError
from tokenwire.services._hardware import vllm_command
from tokenwire.services._loader import Loader
from tokenwire.services._model_routes import add_model_routes
from tokenwire.services._weights import add_weights_routes, check_lora
from tokenwire.services.vllm._engine import VllmEngine
from tokenwire.services.vllm._lora import lora_flags, read_passed_on
from tokenwire.services.vllm._mask import mask_flag
from tokenwire.services.vllm._process import VllmProcess

_METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE"]


def create_app(
    model: str,
    *,
    frozen: bool = False,
    dtype: Dtype = "auto",
    sampling_mask: bool = False,
    lora: LoraConfig | None = None,
    flags: Sequence[str] = (),
    api_key: str | None = None,
) -> FastAPI:
    """A policy server, or with `frozen` a teacher. `flags` go to `vllm serve`, which starts and stops with the app.

    With `lora`, the weights that a policy takes are those of such an adapter.
    """
    check_lora(lora, frozen=frozen)
    check_vllm_flags(flags)
    vllm_command()
    if sampling_mask:
        flags = [mask_flag(), *flags]
    if lora:
        flags = [*lora_flags(lora, dtype), *flags]
    process = VllmProcess()
    loader: Loader[VllmEngine] = Loader(
        lambda: VllmEngine(model, process, dtype, flags, frozen=frozen, lora=lora, fail=loader.fail), stop=process.stop
    )

    async def vllm_metrics() -> bytes:
        return await loader.future.result().metrics() if loader.ready else b""

    name, metrics = "teacher" if frozen else "policy", CollectorRegistry()
    app = create_service(name, loader, metrics, api_key=api_key, bad_input_status=400, more_metrics=vllm_metrics)
    add_model_routes(app, model, loader)
    if not frozen:
        add_weights_routes(app, loader, lora)
    ours = list(app.routes)

    @app.api_route("/{path:path}", methods=_METHODS, include_in_schema=False)
    async def pass_on(request: Request) -> Response:
        """vLLM's other routes, such as /v1/chat/completions."""
        if any(route.matches(request.scope)[0] is Match.PARTIAL for route in ours):
            raise RefusalError(405, f"{request.method} {request.url.path}: Method Not Allowed")
        body, engine = await read_body(request.scope, request.receive), await loader.get()
        target = httpx.URL(raw_path=b"/" + request.scope["raw_path"].lstrip(b"/"))
        held = AsyncExitStack()
        if engine.adapters and request.method != "GET":
            fields = read_passed_on(target.path, body, model)
            if adapter := await held.enter_async_context(engine.adapters.use()):
                body = to_json(fields | {"model": adapter.name})
        try:
            http = await held.enter_async_context(engine.connections.take())
            options = {"content": body, "params": request.url.query, "headers": {"content-type": "application/json"}}
            reply = await held.enter_async_context(http.stream(request.method, target, **options))  # type: ignore[arg-type]
        except BaseException as error:
            await held.__aexit__(type(error), error, error.__traceback__)
            if isinstance(error, httpx.TransportError):
                raise RefusalError(502, f"vLLM does not answer: {error!r}") from None
            raise

        async def chunks() -> AsyncIterator[bytes]:
            async with held:
                async for chunk in reply.aiter_bytes():
                    yield chunk

        if reply.status_code == 404 and b'"error"' not in await reply.aread():
            await held.aclose()
            raise RefusalError(404, f"{request.method} {request.url.path}: Not Found")
        return StreamingResponse(chunks(), reply.status_code, media_type=reply.headers.get("content-type"))

    return app
