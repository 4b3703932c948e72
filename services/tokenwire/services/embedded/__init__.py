"""The embedded engine: a small policy or teacher server on transformers that speaks vLLM's token API."""

from tokenwire.core._extras import require_extra

require_extra("embedded", "The embedded engine")

from tokenwire.services.embedded._app import create_app  # noqa: E402

__all__ = ["create_app"]
