"""Wire types, the renderer config, errors and the prefix tree. Nothing here does I/O."""

from tokenwire.core._errors import (
    InputError,
    MismatchError,
    MissingExtraError,
    NoSignalError,
    ServiceError,
    ServiceTimeoutError,
    TokenwireError,
    TrainingError,
)
from tokenwire.core._generate_api import SamplingParams, VersionSpan
from tokenwire.core._render_api import Message, ParsedMessage, ParsedToolCall, RenderInfo, Tool
from tokenwire.core._renderer import ChatMLRendererConfig, RendererConfig, parse_renderer
from tokenwire.core._tree import PrefixTree
from tokenwire.core._weights_api import TensorSpec, Weights, WeightsInfo

__all__ = [
    "ChatMLRendererConfig",
    "InputError",
    "Message",
    "MismatchError",
    "MissingExtraError",
    "NoSignalError",
    "ParsedMessage",
    "ParsedToolCall",
    "PrefixTree",
    "RenderInfo",
    "RendererConfig",
    "SamplingParams",
    "ServiceError",
    "ServiceTimeoutError",
    "TensorSpec",
    "TokenwireError",
    "Tool",
    "TrainingError",
    "VersionSpan",
    "Weights",
    "WeightsInfo",
    "parse_renderer",
]
