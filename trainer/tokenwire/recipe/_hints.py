"""Where a key that is unknown in its table belongs: in another table, under another type, or by another name."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from tokenwire.core._validation import UNKNOWN_KEY
from tokenwire.recipe._keys import all_keys, tag_of

# As TRL, transformers and prime-rl name them.
_ELSEWHERE = {
    "learning_rate": "optim.lr",
    "lr_scheduler_type": "optim.schedule",
    "adam_beta1": "optim.beta1",
    "adam_beta2": "optim.beta2",
    "num_generations": "batch.group_size",
    "rollouts_per_example": "batch.group_size",
    "batch_size": "batch.prompts",
    "per_device_train_batch_size": "batch.prompts",
    "max_completion_length": "sampling.max_tokens",
    "max_new_tokens": "sampling.max_tokens",
    "max_steps": "steps",
    "save_steps": "checkpoint.every",
    "save_total_limit": "checkpoint.keep",
    "eval_steps": "eval.every",
    "gradient_checkpointing": "trainer.activation_checkpointing",
    "model_name_or_path": "model",
    "reward_funcs": "env.reward",
    "r": "lora.rank",
    "lora_alpha": "lora.alpha",
    "target_modules": "lora.targets",
}
_MOST_PLACES = 3


def with_hint(error: Mapping[str, Any]) -> Mapping[str, Any]:
    """One of pydantic's errors. A better hint takes the place of a guess at the spelling."""
    if not (error["type"] == "refused" and error["msg"].startswith(UNKNOWN_KEY)):
        return error
    *table, name = (part for part in error["loc"] if isinstance(part, str))
    guess, heading, known = error["msg"].removeprefix(UNKNOWN_KEY).partition(" Known here")
    hint = _hint(tuple(table), name.lower(), guess.removeprefix(" Did you mean ").rstrip("?"))
    return {**error, "msg": f"{UNKNOWN_KEY}{heading}{known} {hint}"} if hint else error


def _hint(table: tuple[str, ...], name: str, guess: str) -> str | None:
    if guess == name:  # it has capitals
        return None
    if name in _ELSEWHERE:
        return f"Did you mean {_ELSEWHERE[name]}?"
    keys = list(all_keys())
    if tags := [tag[1] for key in keys if (key.table, key.name) == (table, name) and (tag := tag_of(key.owner))]:
        return f"It is a key of type = {' or '.join(dict.fromkeys(tags))}."
    names = {key.name for key in keys}
    close = [name] if name in names else [] if guess else get_close_matches(name, names, n=1, cutoff=0.8)
    found = [key for key in keys if key.name in close]
    if not found:
        return None
    depth = min(len(key.table) for key in found)
    places = list(dict.fromkeys(key.dotted for key in found if len(key.table) == depth))[:_MOST_PLACES]
    above = " In TOML that goes above the first [table]." if not depth and not found[0].classes else ""
    return f"Did you mean {' or '.join(places)}?{above}"
