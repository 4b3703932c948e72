"""Answers a POST to the render service, without FastAPI's generic checks, which cost more than a short render."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import orjson
from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel

from tokenwire.core._validation import validate
from tokenwire.services._body import parse_body, read_body

_INLINE_BYTES = 2**14
_LARGE_BYTES = 2**20


class Lanes:
    """A request waits only behind its like, and large ones take turns, which bounds their memory."""

    def __init__(self) -> None:
        self._medium = ThreadPoolExecutor(4, "medium")
        self._large = ThreadPoolExecutor(1, "large")

    async def run(self, size: int, work: Callable[[], bytes]) -> bytes:
        if size <= _INLINE_BYTES:  # done sooner than a thread could be woken
            return work()
        lane = self._medium if size <= _LARGE_BYTES else self._large
        return await asyncio.get_running_loop().run_in_executor(lane, work)


class RenderRoute(APIRoute):
    """The endpoint takes the request's model and the service. Its signature still gives the OpenAPI schema."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        if self.body_field is None:
            return super().get_route_handler()
        model: Any = self.body_field.field_info.annotation

        async def handle(request: Request) -> Response:
            state = request.app.state
            body, service = await read_body(request), await state.loader.get()

            def answer() -> bytes:
                reply = self.endpoint(validate(model, parse_body(body, 422)), service)
                return reply.model_dump_json().encode() if isinstance(reply, BaseModel) else orjson.dumps(reply)

            return Response(await state.lanes.run(len(body), answer), media_type="application/json")

        return handle
