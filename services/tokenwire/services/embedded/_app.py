"""The embedded engine's routes."""

import asyncio
from typing import TYPE_CHECKING

from fastapi import FastAPI, Request
from prometheus_client import CollectorRegistry

from tokenwire.core._generate_api import GenerateRequest, GenerateResponse, ModelCard, ModelList
from tokenwire.services._app import create_service
from tokenwire.services._errors import RefusalError
from tokenwire.services._loader import Loader
from tokenwire.services._weights import add_weights_routes

if TYPE_CHECKING:
    from tokenwire.services.embedded._engine import Engine


def create_app(model: str, *, frozen: bool = False, api_key: str | None = None) -> FastAPI:
    """A policy server, or with `frozen` a teacher, which has no `/weights` routes."""
    metrics = CollectorRegistry()

    def load() -> "Engine":
        from tokenwire.services.embedded._engine import Engine  # torch takes seconds, and /health should not wait

        return Engine(model, metrics)

    loader = Loader(load)
    app = create_service("teacher" if frozen else "policy", loader, metrics, api_key=api_key, bad_input_status=400)
    if not frozen:
        add_weights_routes(app, loader)

    @app.get("/v1/models")
    async def models() -> ModelList:
        return ModelList(data=[ModelCard(id=model, max_model_len=(await loader.get()).context)])

    @app.post("/inference/v1/generate")
    async def generate(body: GenerateRequest, request: Request) -> GenerateResponse:
        """Sample from token ids, or score them with `prompt_logprobs`."""
        if body.model not in (None, model):
            raise RefusalError(404, f"This server has {model}, not {body.model}.", "model")
        work = asyncio.create_task((await loader.get()).generate(body))
        hangup = asyncio.ensure_future(request.receive())  # the body is read, so all that can come is a disconnect
        try:
            await asyncio.wait([work, hangup], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                raise RefusalError(408, "The client hung up.")
            return work.result()
        finally:
            work.cancel()
            hangup.cancel()

    return app
