import os

import pytest

from tokenwire.cli import _run
from tokenwire.cli._placement import place
from tokenwire.recipe import load_recipe


@pytest.mark.parametrize(
    ("gpus", "policies", "teachers"),
    [
        ("0", [("0", 0.35)], []),
        ("0", [("0", 0.175)], [("0", 0.175)]),
        ("01", [("1", 0.9)], []),
        ("01", [("1", 0.45)], [("1", 0.45)]),
        ("4567", [("5", 0.9), ("6", 0.9)], [("7", 0.9)]),
    ],
)
def test_gpus_are_divided_and_shared_only_where_too_few(gpus, policies, teachers):
    placement = place(list(gpus), len(teachers))
    assert placement.trainer == gpus[0]
    assert [(each.gpu, each.memory) for each in placement.policies + placement.teachers] == policies + teachers
    assert len(placement.teachers) == len(teachers)


def test_run_starts_a_replica_on_each_spare_gpu_and_keeps_to_its_own(monkeypatch):
    monkeypatch.setattr(_run, "gpus", lambda: ["3", "4", "5"])
    monkeypatch.setenv("TOKENWIRE_VLLM", "sh")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,4,5")
    plans = _run._plan_policies(load_recipe("quickstart", ["policy={engine='vllm', vllm_flags=['-O0']}"]))
    assert [environment["CUDA_VISIBLE_DEVICES"] for _, environment in plans] == ["4", "5"]
    assert plans[0][0][-3:] == ["--", "--gpu-memory-utilization=0.9", "-O0"]
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "3"
