"""The part of vLLM's API that a policy or teacher has, whichever engine is behind it."""

import asyncio
from typing import Any, Protocol

from fastapi import FastAPI, Request, Response

from tokenwire.core._generate_api import (
    Detokenized,
    DetokenizeIds,
    GenerateRequest,
    GenerateResponse,
    ModelCard,
    ModelList,
)
from tokenwire.services._errors import RefusalError
from tokenwire.services._loader import Loader


class ModelEngine(Protocol):
    context: int

    async def generate(self, request: GenerateRequest) -> GenerateResponse | Response: ...

    async def detokenize(self, ids: list[int]) -> Detokenized | Response: ...


def add_model_routes(app: FastAPI, model: str, loader: Loader[ModelEngine]) -> None:
    def check_name(name: str | None) -> None:
        if name not in (None, model):
            raise RefusalError(404, f"This server has {model}, not {name}.", "model")

    @app.get("/v1/models")
    async def models() -> ModelList:
        return ModelList(data=[ModelCard(id=model, max_model_len=(await loader.get()).context)])

    @app.post("/inference/v1/generate", response_model=GenerateResponse)
    async def generate(body: GenerateRequest, request: Request) -> Any:
        """Sample from token ids, or score them with `prompt_logprobs`."""
        check_name(body.model)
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

    @app.post("/detokenize", response_model=Detokenized)
    async def detokenize(body: DetokenizeIds) -> Any:
        """What ids mean to this model, so that a client can compare it with its own vocabulary."""
        check_name(body.model)
        return await (await loader.get()).detokenize(body.tokens)
