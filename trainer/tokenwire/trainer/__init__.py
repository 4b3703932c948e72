"""The trainer: it pulls rollouts, takes a step, and pushes the weights."""

from tokenwire.core._extras import require_extra

require_extra("train", "The trainer")
