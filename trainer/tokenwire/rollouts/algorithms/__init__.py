"""One algorithm a file. An algorithm turns a group of traces into samples; the loss knows none by name."""

from typing import Annotated

from pydantic import SerializeAsAny

from tokenwire.rollouts._kinds import kind_of
from tokenwire.rollouts.algorithms._base import AlgorithmConfig
from tokenwire.rollouts.algorithms._debug import DebugConfig
from tokenwire.rollouts.algorithms._echo import EchoConfig
from tokenwire.rollouts.algorithms._grpo import GrpoConfig
from tokenwire.rollouts.algorithms._hierarchical_grpo import HierarchicalGrpoConfig
from tokenwire.rollouts.algorithms._max_rl import MaxRlConfig
from tokenwire.rollouts.algorithms._opd import OpdConfig
from tokenwire.rollouts.algorithms._opsd import OpsdConfig
from tokenwire.rollouts.algorithms._rae import RaeConfig
from tokenwire.rollouts.algorithms._sft import SftConfig

BUILT_IN = (
    GrpoConfig,
    MaxRlConfig,
    RaeConfig,
    HierarchicalGrpoConfig,
    EchoConfig,
    DebugConfig,
    OpdConfig,
    OpsdConfig,
    SftConfig,
)
AnyAlgorithm = Annotated[AlgorithmConfig, kind_of(AlgorithmConfig, *BUILT_IN, default="grpo"), SerializeAsAny()]
