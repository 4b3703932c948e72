"""The render service: messages to token ids and back, without torch or transformers."""

from tokenwire.core._extras import require_extra

require_extra("render", "The render service")

from tokenwire.services.render._app import create_app  # noqa: E402

__all__ = ["create_app"]
