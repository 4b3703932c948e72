"""The whole recipe."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from tokenwire.core import RendererConfig
from tokenwire.core._access import check_url
from tokenwire.core._validation import StrictModel, refuse
from tokenwire.recipe._training import IpoLoss, LossConfig, OptimConfig
from tokenwire.rollouts._config import BatchConfig, SamplingConfig
from tokenwire.rollouts.algorithms import AlgorithmConfig
from tokenwire.rollouts.algorithms._grpo import GrpoConfig
from tokenwire.rollouts.environments import EnvironmentConfig

_Url = Annotated[str, AfterValidator(check_url)]

NO_VLLM = "this release cannot start vLLM or push weights to it. Use `embedded` or `auto`"


class RenderConfig(StrictModel):
    url: _Url | None = None


class PolicyConfig(StrictModel):
    urls: list[_Url] = Field(default_factory=list)
    engine: Literal["auto", "vllm", "embedded"] = "auto"

    @field_validator("urls")
    @classmethod
    def _one_replica(cls, urls: list[str]) -> list[str]:
        if len(urls) > 1:
            raise ValueError("this release trains against one policy server. Give one URL")
        return urls

    @model_validator(mode="after")
    def _engine_can_start(self) -> Self:
        if self.engine == "vllm":
            raise refuse({"engine": f"cannot be 'vllm': {NO_VLLM}."})
        if self.urls and self.engine != "auto":
            raise refuse({"engine": "is for a server that `run` starts, but policy.urls is set. Leave one out."})
        return self


class Recipe(StrictModel):
    model: str = Field(min_length=1)
    steps: int = Field(default=20, ge=1)
    seed: int = 0
    renderer: RendererConfig | None = None
    algo: AlgorithmConfig = GrpoConfig()
    loss: LossConfig = IpoLoss()
    batch: BatchConfig = BatchConfig()
    sampling: SamplingConfig = SamplingConfig()
    optim: OptimConfig = OptimConfig()
    env: list[EnvironmentConfig] = Field(min_length=1)
    render: RenderConfig = RenderConfig()
    policy: PolicyConfig = PolicyConfig()

    @model_validator(mode="after")
    def _environments_fit(self) -> Self:
        labels = [env.label for env in self.env]
        for index, env in enumerate(self.env):
            if env.label in labels[:index]:
                raise refuse({f"env.{index}.name": f"must tell it from the other environment called {env.label}."})
            algo = env.algo or self.algo
            if self.batch.group_size < algo.least_group_size:
                reason = f"must be at least {algo.least_group_size}: {algo.type} compares the rollouts of a group."
                raise refuse({"batch.group_size": reason})
        return self
