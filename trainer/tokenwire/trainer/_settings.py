"""From a recipe to what the learner is told."""

from collections.abc import Callable

from tokenwire.learner import Adam, Settings
from tokenwire.learner.losses import Dppo, Icepop, Ipo, Loss
from tokenwire.recipe import Recipe

_LOSSES: dict[str, Callable[..., Loss]] = {"ipo": Ipo, "dppo": Dppo, "icepop": Icepop}


def learner_settings(recipe: Recipe, served: str = "F32") -> Settings:
    """`served` is the policy's dtype, by safetensors' name."""
    return Settings(
        loss=_LOSSES[recipe.loss.type](**recipe.loss.model_dump(exclude={"type"})),
        adam=Adam(**recipe.optim.model_dump(exclude={"lr", "schedule"})),
        served=served,
        lora=recipe.lora,
        seed=recipe.seed,
        max_mismatch=recipe.policy.max_mismatch,
        dtype=recipe.trainer.dtype,
        pass_tokens=recipe.batch.micro_batch_tokens,
        recompute=recipe.trainer.activation_checkpointing,
    )
