"""Scores a model on the held-out tasks, and lists some that it gets wrong.

python examples/mistakes.py [KEY=VALUE]...
"""

import sys

from tokenwire import api

(score,) = api.evaluate("quickstart", sys.argv[1:])
wrong = [trace for trace in score.traces if trace.reward == 0]
print(f"{score.model} gets {len(wrong)} of {score.n} wrong")
for trace in wrong[:5]:
    print(f"  expected {trace.task.answer!r}, and got {trace.reply!r}")
