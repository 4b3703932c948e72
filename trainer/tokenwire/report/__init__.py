"""One HTML page about one run or several."""

from tokenwire.core._extras import require_extra

require_extra("report", "The report")

from tokenwire.report._page import write_report  # noqa: E402

__all__ = ["write_report"]
