"""What it takes to run vLLM on an adapter, while clients see one model whose weights change."""

from fastapi import Response
from pydantic_core import from_json, to_json

from tokenwire.core import InputError, LoraConfig
from tokenwire.core._engines import Dtype
from tokenwire.services._body import parse_body
from tokenwire.services._errors import RefusalError
from tokenwire.services._hardware import gpus
from tokenwire.services.vllm._adapters import Adapter

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # vLLM takes no other limit, and pads a smaller adapter
# Listed, because a route that ignored `model` would sample from the base without a sign.
_ROUTES = ("/v1/chat/completions", "/v1/completions", "/tokenize")


def lora_flags(config: LoraConfig, dtype: Dtype) -> list[str]:
    if dtype == "float32" and gpus():
        raise InputError("vLLM's LoRA kernels for a GPU have no float32. Use bfloat16, float16 or --engine embedded.")
    return [
        "--enable-lora",
        f"--max-lora-rank={next(rank for rank in _RANKS if rank >= config.rank)}",
        "--max-loras=2",  # or a new version's requests wait for all of the old one's
    ]


def stamped(reply: Response, model: str, adapter: Adapter) -> Response:
    """vLLM stamps tokens with the version of its base weights, which never change here."""
    if reply.status_code != 200:
        return reply
    body = from_json(bytes(reply.body)) | {"model": model}
    for choice in body["choices"]:
        for span in choice["weight_versions"] or ():
            span["version"] = adapter.version
    return Response(to_json(body), media_type="application/json")


def read_passed_on(path: str, body: bytes, model: str) -> dict[str, object]:
    """The body of a request for one of vLLM's own routes. Refuses what might not reach the committed adapter."""
    if path not in _ROUTES:
        raise RefusalError(404, f"With --lora, {path} is not passed on to vLLM. These are: {', '.join(_ROUTES)}.")
    fields = parse_body(body, 400)
    if not isinstance(fields, dict):
        raise InputError("The body must be a JSON object.")
    if fields.get("model") not in (None, "", model):
        raise RefusalError(404, f"This server has {model}, not {fields['model']!s:.200}.", "model")
    return fields
