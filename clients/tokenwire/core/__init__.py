"""Wire types, the renderer config, errors, the prefix tree, log records and atomic writes. It uses no network."""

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
from tokenwire.core._lora import LoraConfig
from tokenwire.core._messages import Message, Tool
from tokenwire.core._own_renderers import ChatMLRendererConfig, MuseGlimmerRendererConfig, PluginRendererConfig
from tokenwire.core._render_api import Bridged, Include, ParsedMessage, ParsedToolCall, Rendered, RenderInfo, Span
from tokenwire.core._renderer import RendererConfig, parse_renderer
from tokenwire.core._tree import PrefixTree
from tokenwire.core._weights_api import TensorSpec, Weights, WeightsInfo

__all__ = [
    "Bridged",
    "ChatMLRendererConfig",
    "Include",
    "InputError",
    "LoraConfig",
    "Message",
    "MismatchError",
    "MissingExtraError",
    "MuseGlimmerRendererConfig",
    "NoSignalError",
    "ParsedMessage",
    "ParsedToolCall",
    "PluginRendererConfig",
    "PrefixTree",
    "RenderInfo",
    "Rendered",
    "RendererConfig",
    "SamplingParams",
    "ServiceError",
    "ServiceTimeoutError",
    "Span",
    "TensorSpec",
    "TokenwireError",
    "Tool",
    "TrainingError",
    "VersionSpan",
    "Weights",
    "WeightsInfo",
    "parse_renderer",
]
