"""Built-in and users' reward functions, and their weighted sum."""

from tokenwire.rollouts.rewards._config import RewardConfig, RewardPart
from tokenwire.rollouts.rewards._rewards import RewardCall, Rewards, Score

__all__ = ["RewardCall", "RewardConfig", "RewardPart", "Rewards", "Score"]
