"""The overlays on a real API server without nodes.

TOKENWIRE_KUBE is a command that runs its arguments with KUBECONFIG set to a throw-away one. No other cluster is used.
"""

import json
import os
import shlex
import shutil
import subprocess
import time
from types import SimpleNamespace

import pytest

from tests.deploy.manifests import K8S, OVERLAYS, Overlay, container, kubectl_program
from tests.support import unavailable


@pytest.fixture(scope="module")
def server():
    """The KUBECONFIG and the PATH that the command gives."""
    wrapper = os.environ.get("TOKENWIRE_KUBE") or unavailable("TOKENWIRE_KUBE names no command for an API server")
    command = [*shlex.split(wrapper), "sh", "-c", 'echo "ready|$KUBECONFIG|$PATH"; cat']
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        said = next((line for line in process.stdout if line.startswith("ready|")), "||")
        _, kubeconfig, path = said.strip().split("|", 2)
        assert kubeconfig, "TOKENWIRE_KUBE has set no KUBECONFIG"
        yield SimpleNamespace(flag=f"--kubeconfig={kubeconfig}", path=path)


@pytest.fixture(scope="module")
def kubectl(server, tmp_path_factory):
    """In the namespace of k8s/namespace.yaml. A warning is a failure."""
    options = [server.flag, f"--cache-dir={tmp_path_factory.mktemp('kubectl')}", "-n", "tokenwire"]

    def kubectl(*words, objects=(), refused=False):
        command = [kubectl_program(), *options, "--warnings-as-errors", *map(str, words)]
        listed = "\n".join(map(json.dumps, objects))  # kubectl would validate a List by itself
        done = subprocess.run(command, input=listed, capture_output=True, text=True, timeout=120)
        assert bool(done.returncode) == refused, done.stdout + done.stderr
        return done.stderr if refused else done.stdout

    kubectl("apply", "-f", K8S / "namespace.yaml")
    return kubectl


DRY_RUN = ("create", "--dry-run=server", "--validate=strict", "-f", "-")


@pytest.mark.parametrize("name", OVERLAYS)
def test_overlay_and_its_pods_are_admitted_at_the_restricted_level_without_a_warning(kubectl, name):
    overlay = Overlay(name)
    objects = [*overlay.objects, *overlay.pods.values()]  # Pod Security is enforced on pods alone
    assert kubectl(*DRY_RUN, objects=objects).count("created (server dry run)") == len(objects)


def test_server_warns_of_a_workload_refuses_its_pod_and_knows_its_fields(kubectl):
    overlay = Overlay("gpu")
    del container(overlay.pod("policy"))["securityContext"]["capabilities"]  # which the baseline level would allow
    container(overlay.pod("trainer"))["startUpProbe"] = {}
    objects = overlay.all("Deployment")["policy"], overlay.pod("policy"), overlay.all("Job")["trainer"]
    said = kubectl(*DRY_RUN, objects=objects, refused=True)
    assert 'Warning: would violate PodSecurity "restricted:latest"' in said
    assert 'pods "policy-0" is forbidden: violates PodSecurity "restricted:latest"' in said
    assert 'unknown field "spec.template.spec.containers[0].startUpProbe"' in said
    assert "warning received" in kubectl(*DRY_RUN, objects=objects[:1], refused=True)


def until(look):
    for _ in range(240):
        if found := look():
            return found
        time.sleep(0.5)
    pytest.fail("the Job controller did not get there")


def test_job_controller_replaces_stopped_pods_for_free_and_does_not_retry_bad_input(kubectl, server):
    """The real controller, with the test in the place of the kubelets."""
    program = shutil.which("kube-controller-manager", path=server.path) or unavailable("no kube-controller-manager")
    options = [server.flag, "--controllers=job", "--leader-elect=false", "--secure-port=0"]
    job = Overlay("multi-node").all("Job")["trainer"]

    def get(*words):
        return json.loads(kubectl("get", *words, "-o", "json"))

    def end(index, code, *conditions):
        labels = (
            f"batch.kubernetes.io/job-completion-index={index},controller-uid={get('job/trainer')['metadata']['uid']}"
        )
        (pod,) = until(lambda: get("pods", "-l", labels, "--field-selector=status.phase=Pending")["items"])
        ended = {"name": "main", "state": {"terminated": {"exitCode": code, "finishedAt": "2020-01-01T00:00:00Z"}}}
        status = {
            "phase": "Failed" if code else "Succeeded",
            "containerStatuses": [ended],
            "conditions": [{"type": each, "status": "True"} for each in conditions],
        }
        kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", "-p", json.dumps({"status": status}))

    def outcome():
        status = until(lambda: (found := get("job/trainer")["status"]).get("conditions") and found)
        kubectl("delete", "job/trainer")
        return status["conditions"][0]["reason"], status.get("failed", 0)

    with subprocess.Popen([program, *options], stderr=subprocess.DEVNULL) as controller:
        try:
            kubectl("create", "-f", "-", objects=[job])
            for _ in range(job["spec"]["backoffLimitPerIndex"] + 1):
                end(0, 143)
                end(1, 137, "DisruptionTarget")
            end(0, 1)
            end(0, 0)
            assert outcome() == ("SuccessPolicy", 1)

            kubectl("create", "-f", "-", objects=[job])
            end(1, 143)
            end(0, 2)
            assert outcome()[0] == "PodFailurePolicy"

            kubectl("create", "-f", "-", objects=[job])
            for _ in range(job["spec"]["backoffLimitPerIndex"] + 1):
                end(0, 1)
            assert outcome()[0] == "MaxFailedIndexesExceeded"
        finally:
            controller.terminate()
