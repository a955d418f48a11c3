"""deploy/ and docker/ are checked against the tools' own schemas and parsers; nothing here starts a cluster.

KUBERAY_CRDS is a folder with KubeRay's ray.io_rayclusters.yaml and ray.io_rayjobs.yaml.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from functools import cache
from pathlib import Path

import click
import jsonschema
import pytest
import yaml
from packaging.requirements import Requirement

import distseq
from distseq.api.setup import Arguments
from distseq.cli import main

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
JOBS = sorted(path.name for path in DEPLOY.glob("kuberay/rayjob*.yaml"))
MANIFESTS = ["raycluster.yaml", *JOBS]
IMAGE = f"distseq:{tomllib.loads((ROOT / 'pyproject.toml').read_text())['project']['version']}"


def load(path):
    return yaml.load(path.read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def closed(schema):
    """Kubernetes drops or refuses a field that its schema does not list, which plain JSON Schema would accept."""
    schema = dict(schema)
    if "properties" in schema:
        schema["properties"] = {name: closed(inner) for name, inner in schema["properties"].items()}
        schema.setdefault("additionalProperties", False)
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            schema[key] = closed(schema[key])
    return schema


@cache
def validator(kind):
    if "KUBERAY_CRDS" not in os.environ:
        pytest.skip("set KUBERAY_CRDS to the folder of KubeRay's schemas")
    versions = load(Path(os.environ["KUBERAY_CRDS"], f"ray.io_{kind.lower()}s.yaml"))["spec"]["versions"]
    [schema] = [version["schema"]["openAPIV3Schema"] for version in versions if version["name"] == "v1"]
    return jsonschema.Draft4Validator(closed(schema))


def cluster_of(manifest):
    return manifest["spec"].get("rayClusterSpec", manifest["spec"])


def parse_ray_command(line):
    from ray.scripts.scripts import cli as command

    program, *arguments = shlex.split(line) if isinstance(line, str) else line
    assert program == "ray"
    while isinstance(command, click.Group):
        command = command.commands[arguments.pop(0)]
    return command.make_context(command.name, arguments).params


def dockerfile(instruction):
    lines = (ROOT / "docker" / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    return [line.partition(" ")[2] for line in lines if line.startswith(f"{instruction} ")]


@pytest.mark.parametrize("name", MANIFESTS)
def test_manifests_fit_the_schema_and_a_misspelt_field_does_not(name):
    manifest = load(DEPLOY / "kuberay" / name)
    assert manifest["apiVersion"] == "ray.io/v1"
    validator(manifest["kind"]).validate(manifest)
    cluster_of(manifest)["workerGroupSpecs"][0]["template"]["spec"]["containers"][0]["volumeMount"] = []
    with pytest.raises(jsonschema.ValidationError, match="volumeMount"):
        validator(manifest["kind"]).validate(manifest)


@pytest.mark.parametrize("name", MANIFESTS)
def test_manifests_have_a_token_shared_storage_and_the_pinned_ray(name):
    cluster = cluster_of(load(DEPLOY / "kuberay" / name))
    assert cluster["authOptions"] == {"mode": "token"} and cluster["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert f"ray=={cluster['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()
    claim = load(DEPLOY / "kuberay" / "storage.yaml")["metadata"]["name"]
    for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]:
        pod = group["template"]["spec"]
        assert pod["containers"][0]["image"] == IMAGE
        assert pod["securityContext"]["runAsUser"] == int(dockerfile("USER")[-1])
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in pod["containers"][0]["volumeMounts"]}
        assert mounted["/shared"]["persistentVolumeClaim"]["claimName"] == claim
        assert mounted["/dev/shm"]["emptyDir"]["medium"] == "Memory"


@pytest.mark.parametrize("name", JOBS)
def test_entrypoints_parse_and_ask_for_what_their_cluster_has(name, monkeypatch):
    class Parsed(Exception):
        pass

    def stop_before_reading(task, *, train, run, valid, **options):
        raise Parsed(run, Arguments.of(task, options).resources)

    manifest = load(DEPLOY / "kuberay" / name)
    program, *arguments = shlex.split(manifest["spec"]["entrypoint"])
    assert program == "distseq"
    monkeypatch.setattr(distseq, "train", stop_before_reading)
    monkeypatch.setattr(sys, "argv", [program, *arguments])
    monkeypatch.setattr("warnings.formatwarning", None)  # the CLI sets its own
    with pytest.raises(Parsed) as parsed:
        main()

    run, resources = parsed.value.args
    [group] = cluster_of(manifest)["workerGroupSpecs"]
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert run.startswith("/shared/")
    assert resources.workers == (group["minReplicas"], group["maxReplicas"])
    assert resources.cpus_per_worker == int(limits["cpu"])
    assert (resources.device == "cuda") == ("nvidia.com/gpu" in limits)


def test_the_launcher_file_fits_rays_schema():
    import ray

    config = load(DEPLOY / "cluster-aws.yaml")
    jsonschema.validate(config, json.loads((Path(ray.__file__).parent / "autoscaler" / "ray-schema.json").read_text()))
    assert config["auth_mode"] == "token" and config["head_node_type"] in config["available_node_types"]
    assert parse_ray_command(config["head_start_ray_commands"][-1])["dashboard_host"] in (
        "127.0.0.1",
        "localhost",
        None,
    )
    assert parse_ray_command(config["worker_start_ray_commands"][-1])["address"]


def test_the_runtime_env_installs_every_dependency():
    from ray.runtime_env import RuntimeEnv

    _, *packages = RuntimeEnv(**load(DEPLOY / "runtime-env.yaml"))["pip"]["packages"]
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    found, wanted = ({r.name: r.extras for r in map(Requirement, lines)} for lines in (packages, needed))
    assert found == wanted


def test_the_image_is_not_root_takes_any_base_and_runs_any_command():
    assert dockerfile("FROM") == ["${BASE}"] and dockerfile("USER")[-1] == "1000" and not dockerfile("ENTRYPOINT")
    assert "RAY_AUTH_MODE=token" in dockerfile("ENV")[0].split()
    [command] = map(json.loads, dockerfile("CMD"))
    subprocess.run([sys.executable, "-m", *command], check=True, capture_output=True)


def test_the_image_installs_only_pinned_dependencies():
    installs = [step for line in dockerfile("RUN") for step in re.findall(r"pip install[^&;]*", line)]
    assert installs and all("--constraint constraints.txt" in step or "--no-deps ." in step for step in installs)
    pinned = set(re.findall(r"^(.+)==", (ROOT / "constraints.txt").read_text(), re.MULTILINE))
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {Requirement(line).name for line in needed} <= pinned


def test_the_build_context_is_what_the_image_copies():
    copied = {source for line in dockerfile("COPY") for source in line.split()[:-1]}
    patterns = (ROOT / ".dockerignore").read_text().splitlines()
    assert "*" in patterns and copied == {pattern[1:] for pattern in patterns if pattern.startswith("!")}
    assert all((ROOT / source).exists() for source in copied)


def test_compose_has_two_nodes_with_a_token_and_publishes_only_on_loopback():
    services = load(DEPLOY / "compose.yaml")["services"]
    head, worker = services.values()
    for node in (head, worker):
        assert node["image"] == IMAGE and node["volumes"] == ["shared:/shared"] and "network_mode" not in node
        assert node["environment"]["RAY_AUTH_MODE"] == "token"
        assert node["environment"]["RAY_AUTH_TOKEN"].startswith("${RAY_AUTH_TOKEN:?")
        start = parse_ray_command(node["command"])
        assert start["block"] and start["object_store_memory"] < int(node["shm_size"].removesuffix("gb")) * 2**30
    start = parse_ray_command(head["command"])
    assert start["head"] and parse_ray_command(worker["command"])["address"] == f"head:{start['port']}"
    assert head["ports"] == [f"127.0.0.1:8265:{start['dashboard_port']}"] and "ports" not in worker
    assert parse_ray_command(head["healthcheck"]["test"][1:])["address"].endswith(f":{start['dashboard_port']}")
    assert (DEPLOY / head["build"]["context"] / head["build"]["dockerfile"]).exists()
    assert set(head["build"]["args"]) == {argument.partition("=")[0] for argument in dockerfile("ARG")}


def test_docker_compose_accepts_the_file_only_with_a_token():
    compose = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    if not shutil.which(compose[0]) or subprocess.run([*compose, "version"], capture_output=True).returncode:
        pytest.skip("needs Docker Compose; its client is enough")

    def config(token):
        command = [*compose, "--file", DEPLOY / "compose.yaml", "config"]
        return subprocess.run(command, env=os.environ | {"RAY_AUTH_TOKEN": token}, capture_output=True, text=True)

    accepted, refused = config("secret"), config("")
    assert accepted.returncode == 0, accepted.stderr
    assert [port["host_ip"] for port in yaml.safe_load(accepted.stdout)["services"]["head"]["ports"]] == ["127.0.0.1"]
    assert refused.returncode and "RAY_AUTH_TOKEN" in refused.stderr
