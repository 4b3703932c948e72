"""The render service's routes."""

from typing import Annotated

from fastapi import Body, Depends, FastAPI
from prometheus_client import CollectorRegistry

from tokenwire.core import ParsedMessage, RendererConfig, RenderInfo, parse_renderer
from tokenwire.core._render_api import (
    ConfigRequest,
    DetokenizeRequest,
    ParseRequest,
    RenderRequest,
    Text,
    TokenIds,
    TokenizeRequest,
)
from tokenwire.services._app import create_service
from tokenwire.services._loader import Loader
from tokenwire.services.render._service import RenderService

_CHAT = {"messages": [{"role": "user", "content": "Hello"}]}


def create_app(model: str, renderer: RendererConfig | None = None, *, api_key: str | None = None) -> FastAPI:
    """`model` is a hub name or a folder. Without `renderer`, the family is inferred from the chat template."""
    checked = None if renderer is None else parse_renderer(renderer)
    loader = Loader(lambda: RenderService(model, checked))
    app = create_service("render", loader, CollectorRegistry(), api_key=api_key, bad_input_status=422)
    loaded = Depends(loader.get)

    # The routes are not async, so they run in threads and a long one does not hold up the probes.

    @app.post("/render")
    def render(request: Annotated[RenderRequest, Body(examples=[_CHAT])], service: RenderService = loaded) -> TokenIds:
        """A conversation as the ids that the model is fed."""
        return service.render(request)

    @app.post("/parse")
    def parse(request: ParseRequest, service: RenderService = loaded) -> ParsedMessage:
        """Sampled ids as a message."""
        return service.parse(request)

    @app.post("/tokenize")
    def tokenize(request: TokenizeRequest, service: RenderService = loaded) -> TokenIds:
        """Text as ids, with no template around it. Control-token text becomes control ids."""
        return service.tokenize(request)

    @app.post("/detokenize")
    def detokenize(request: DetokenizeRequest, service: RenderService = loaded) -> Text:
        """Ids as text, control tokens included."""
        return service.detokenize(request)

    @app.get("/config")
    def config(service: RenderService = loaded) -> RenderInfo:
        """The server's renderer, and what follows from it."""
        return service.config(ConfigRequest())

    @app.post("/config")
    def config_of(request: ConfigRequest, service: RenderService = loaded) -> RenderInfo:
        """The same for the renderer in the request."""
        return service.config(request)

    return app
