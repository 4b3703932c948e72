"""One algorithm a file. An algorithm turns a group of traces into samples; the loss knows none by name."""

from typing import Annotated

from pydantic import SerializeAsAny

from tokenwire.core._validation import one_of
from tokenwire.rollouts.algorithms._grpo import GrpoConfig

AlgorithmConfig = Annotated[GrpoConfig, one_of(GrpoConfig, default="grpo"), SerializeAsAny()]
