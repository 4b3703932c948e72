"""The HTTP services, and what they share."""

from tokenwire.core._extras import require_extra

require_extra("server", "tokenwire.services")
