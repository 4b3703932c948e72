from tokenwire.core import ParsedMessage
from tokenwire.rollouts._schedule import task_index
from tokenwire.rollouts.environments._reverse import Reverse


def test_training_sees_no_order_of_a_held_out_set():
    env = Reverse()
    train, held_out = ({frozenset(t.answer.split(", ")) for t in tasks} for tasks in (env.train_tasks, env.eval_tasks))
    assert len({task.answer for task in env.eval_tasks}) == 96 == 6 * len(held_out)
    assert not train & held_out


async def test_reverse_rewards_only_the_exact_answer():
    env = Reverse()
    task = env.eval_tasks[0]
    a, b, c = task.prompt[-1]["content"].split(", ")
    replies = [f"{c}, {b}, {a}", f" {c}, {b}, {a}\n", f"{a}, {b}, {c}", f"{c}, {b}, {a}.", ""]
    assert await env.rewards(task, [ParsedMessage(content=reply) for reply in replies]) == [1, 1, 0, 0, 0]


def test_each_epoch_has_every_task_once_in_an_order_that_the_seed_decides():
    def epoch(seed, number):
        return [task_index(seed, "env", 20, 20 * number + offset) for offset in range(20)]

    assert sorted(epoch(0, 0)) == sorted(epoch(0, 1)) == list(range(20))
    assert epoch(0, 1) != epoch(0, 0) != epoch(1, 0)
