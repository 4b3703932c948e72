"""Where a run's figures go, besides its folder."""

from tokenwire.core._validation import StrictModel


class MonitorConfig(StrictModel):
    host: str = "127.0.0.1"
    port: int | None = None
