"""deploy/ is checked against the tools' own schemas and parsers; nothing here starts a cluster.

KUBERAY_CRDS is a folder with KubeRay's ray.io_rayclusters.yaml and ray.io_rayjobs.yaml.
"""

import json
import os
import shlex
import sys
import tomllib
from functools import cache
from pathlib import Path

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
    from ray.scripts.scripts import cli

    program, command, *arguments = shlex.split(line) if isinstance(line, str) else line
    assert program == "ray"
    return cli.commands[command].make_context(command, arguments).params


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
