"""A recipe's [batch] and [sampling]."""

from pydantic import Field, field_validator
from pydantic_core.core_schema import ValidationInfo

from tokenwire.core._validation import StrictModel


class BatchConfig(StrictModel):
    prompts: int = Field(default=8, ge=1)
    group_size: int = Field(default=8, ge=1, le=16384)
    micro_batch_tokens: int = Field(default=1024, ge=1)


class SamplingConfig(StrictModel):
    temperature: float = 1.0
    max_tokens: int = Field(default=256, ge=1)
    top_p: float = 1.0
    top_k: int = 0

    @field_validator("temperature")
    @classmethod
    def _can_divide(cls, temperature: float) -> float:
        if temperature < 0.01:
            raise ValueError("training needs at least 0.01, so that rollouts differ. Evaluation is always greedy")
        return temperature

    @field_validator("top_p", "top_k")
    @classmethod
    def _cuts_nothing(cls, value: float, info: ValidationInfo) -> float:
        if value not in ((1,) if info.field_name == "top_p" else (0, -1)):
            raise ValueError(
                "the trainer cannot reproduce a truncated distribution, so its gradient would be biased. "
                "Leave this out, and lower the temperature instead"
            )
        return value
