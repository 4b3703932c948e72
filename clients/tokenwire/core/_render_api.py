"""What the render service takes and gives."""

from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import BaseModel, Field, field_validator, model_validator

from tokenwire.core._renderer import RendererConfig
from tokenwire.core._validation import StrictModel, refuse

Message: TypeAlias = dict[str, Any]
"""A chat message in OpenAI's shape."""

Tool: TypeAlias = dict[str, Any]
"""A tool in OpenAI's shape. Templates print it as JSON, so it passes through untouched, key order included."""

TokenId: TypeAlias = Annotated[int, Field(ge=0)]


class _Function(StrictModel):
    name: str
    arguments: dict[str, Any] | str


class _ToolCall(StrictModel):
    type: Literal["function"] = "function"
    id: str | None = None
    function: _Function


class ChatMessage(StrictModel):
    """A checked `Message`. Renderers drop what they do not know, so nothing unknown may reach them."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_text_parts(cls, content: object) -> object:
        if not isinstance(content, list):
            return content
        for index, part in enumerate(content):
            if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
                raise refuse({str(index): 'is not a text part. Only {"type": "text", "text": ...} is supported.'})
        return "".join(part["text"] for part in content)

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        for field in ("reasoning_content", "tool_calls"):
            if self.role != "assistant" and getattr(self, field):
                raise refuse({field: f"belongs in an assistant message, not in a {self.role} message."})
        if self.content is None and not (self.tool_calls or self.reasoning_content):
            raise refuse({"content": "is required."})
        return self


class ConfigRequest(StrictModel):
    renderer: RendererConfig | None = Field(
        default=None, description="Replaces the server's renderer for this request."
    )


class RenderRequest(ConfigRequest):
    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[Tool] | None = None
    add_generation_prompt: bool = True
    allow_control_tokens: bool = Field(
        default=False, description="Let control-token text in system, user and tool content become control ids."
    )


class ParseRequest(ConfigRequest):
    token_ids: list[TokenId]
    prompt_ids: list[TokenId] | None = None
    tools: list[Tool] | None = None


class TokenizeRequest(ConfigRequest):
    text: str


class DetokenizeRequest(ConfigRequest):
    token_ids: list[TokenId]


class TokenIds(BaseModel):
    token_ids: list[int]


class Text(BaseModel):
    text: str
    unknown_ids: list[int] = []


class ParsedToolCall(BaseModel):
    """One attempt at a call, well formed or not: `status` is "ok" or says what is wrong, and `raw` is the text."""

    name: str | None
    arguments: Any
    status: str
    raw: str


class ParsedMessage(BaseModel):
    """`unknown_ids` are in the model's padding rows: they have no text, and read as U+FFFD."""

    content: str
    reasoning_content: str | None = None
    tool_calls: list[ParsedToolCall] = []
    unknown_ids: list[int] = []


class RenderInfo(BaseModel):
    model: str
    renderer: RendererConfig
    fingerprint: str
    tokenizer_fingerprint: str
    stop_token_ids: list[int]
    pad_id: int | None
