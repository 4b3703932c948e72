"""Environments pose tasks and give rewards. They see messages, never tokens."""

from typing import Annotated

from pydantic import SerializeAsAny

from tokenwire.core._validation import one_of
from tokenwire.rollouts.environments._reverse import ReverseConfig

EnvironmentConfig = Annotated[ReverseConfig, one_of(ReverseConfig), SerializeAsAny()]
