"""Environments pose tasks and give rewards. They see messages, never tokens."""

from typing import Annotated

from pydantic import SerializeAsAny

from tokenwire.rollouts._kinds import kind_of
from tokenwire.rollouts.environments._alphabet_sort import AlphabetSortConfig
from tokenwire.rollouts.environments._base import EnvironmentConfig
from tokenwire.rollouts.environments._calculator import CalculatorConfig
from tokenwire.rollouts.environments._dataset import DatasetConfig
from tokenwire.rollouts.environments._gym import ReasoningGymConfig
from tokenwire.rollouts.environments._nim import NimConfig
from tokenwire.rollouts.environments._propose_reverse import ProposeReverseConfig
from tokenwire.rollouts.environments._reverse import ReverseConfig
from tokenwire.rollouts.environments._verifiers import VerifiersConfig

BUILT_IN = (
    DatasetConfig,
    ReverseConfig,
    AlphabetSortConfig,
    CalculatorConfig,
    NimConfig,
    ProposeReverseConfig,
    VerifiersConfig,
    ReasoningGymConfig,
)
AnyEnvironment = Annotated[EnvironmentConfig, kind_of(EnvironmentConfig, *BUILT_IN), SerializeAsAny()]
