"""Defines an environment where it is used, as in a notebook, and checks and trains it with no recipe file.

python examples/own_environment.py [KEY=VALUE]...
"""

import json
import sys

from tokenwire import api
from tokenwire.rollouts import Environment, EnvironmentConfig, Task

NAMES = ["Anna", "Ben", "Carl", "Emma", "Grace", "Jack", "Kate", "Leo", "Mary", "Tom"]


class Brief(Environment):
    """The shorter the greeting, the higher the reward."""

    def __init__(self, characters):
        tasks = [Task(prompt=[{"role": "user", "content": f"Greet {name}."}]) for name in NAMES]
        self.train_tasks, self.eval_tasks, self.characters = tasks[:7], tasks[7:], characters

    async def play(self, task, episode):
        agent = episode.agent()
        reply = await agent.reply(task.prompt)
        agent.reward = 1 - len(reply.content) / self.characters


class BriefConfig(EnvironmentConfig):
    characters: int = 80

    def build(self):
        return Brief(self.characters)


recipe = api.check(
    {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "steps": 4,
        "batch": {"prompts": 4},
        "sampling": {"max_tokens": 16},
        "optim": {"lr": 1e-5},
        "env": [{"type": "__main__:BriefConfig", "name": "brief"}],
    },
    sys.argv[1:],
)
run = api.run(recipe)
print(
    "rewards by step:",
    [round(json.loads(line)["reward"], 2) for line in (run / "metrics.jsonl").read_text().splitlines()],
)
