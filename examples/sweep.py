"""Trains at two learning rates, scores each result, and draws one report that compares the runs.

python examples/sweep.py [KEY=VALUE]...
"""

import sys

from tokenwire import api
from tokenwire.recipe import load_recipe

recipe = load_recipe("quickstart", ["steps=5", *sys.argv[1:]])
runs, scores = [], {}
for lr in (1e-6, 1e-5):
    runs.append(api.run(recipe, {"optim.lr": lr}))
    (scores[lr],) = api.evaluate(recipe, model=runs[-1])

for lr, score in scores.items():
    print(f"lr {lr:g} scores {score.reward:.2f} +/- {score.stderr:.2f}")
print("compared in", api.report(*runs, out="runs/sweep.html"))
