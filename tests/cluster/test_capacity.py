"""Requests against Ray's real autoscaler, whose nodes take longer to come than a shortage may last."""

import json

import pytest
from ray_nodes import two_machines

import distseq

pytestmark = pytest.mark.ray

GRACE_SECONDS = 4
HEAD_ID = "f" * 51 + "00000"
PROVIDER = f"""
import time
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider

class Slow(FakeMultiNodeProvider):
    def create_node_with_resources_and_labels(self, *arguments):
        time.sleep({GRACE_SECONDS + 1})
        super().create_node_with_resources_and_labels(*arguments)
"""
DRIVER = f"""
import json, ray
from distseq.cluster import capacity
from distseq.errors import InputError
from distseq.options import Resources

def request(**options):
    try:
        return vars(capacity.Request.of(Resources(**options), embedded=False))
    except InputError as error:
        return str(error)

ray.init()
capacity.GRACE_SECONDS = {GRACE_SECONDS}
answers = [request(), request(device="cuda", workers=2), request(), request(device="cpu"), request(cpus_per_worker=4)]
json.dump(answers, open("answers.json", "w"))
"""


def test_an_autoscaler_is_waited_for_only_while_it_can_help():
    with two_machines() as cluster:
        config = {
            "cluster_name": "test",
            "provider": {
                "type": "external",
                "module": "provider.Slow",
                "gcs_address": f"{cluster.head.address}:6379",
                "use_node_id_as_ip": True,
                "disable_node_updaters": True,
                "disable_launch_config_check": True,
            },
            "max_workers": 1,
            "head_node_type": "ray.head.default",
            "available_node_types": {
                "ray.head.default": {"resources": {"CPU": 2}, "node_config": {}, "max_workers": 0},
                "gpu": {
                    "resources": {"CPU": 3, "GPU": 2, "object_store_memory": 10**8},
                    "node_config": {},
                    "max_workers": 1,
                },
            },
        }
        stages = ["initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"]
        config |= {f"{stage}_commands": [] for stage in stages} | {"file_mounts": {}, "cluster_synced_files": []}
        for name, text in {"provider.py": PROVIDER, "driver.py": DRIVER, "config.json": json.dumps(config)}.items():
            (cluster.folder / name).write_text(text)
        cluster.head.start_ray(
            "--head --num-cpus 2 --include-dashboard false --autoscaling-config config.json",
            PYTHONPATH=str(cluster.folder),
            AUTOSCALER_UPDATE_INTERVAL_S="1",
            RAY_FAKE_CLUSTER="1",
            RAY_enable_autoscaler_v2="1",
            RAY_CLOUD_INSTANCE_ID=HEAD_ID,
            RAY_OVERRIDE_NODE_ID_FOR_TESTING=HEAD_ID,
        )
        cluster.head.run("until grep -qs RAY_RUNNING head/session_latest/logs/monitor.*; do sleep 0.2; done")
        cluster.head.run(
            "python driver.py", PYTHONPATH=distseq.__path__[0] + "/..", RAY_ADDRESS=f"{cluster.head.address}:6379"
        )
        before, asked, after, on_cpus, too_wide = json.loads((cluster.folder / "answers.json").read_text())

    assert before == {"fewest": 2, "most": 2, "cpus": 1, "use_gpu": False}
    assert asked == after == {"fewest": 2, "most": 2, "cpus": 1, "use_gpu": True}
    assert on_cpus == {"fewest": 5, "most": 5, "cpus": 1, "use_gpu": False}
    assert "needs 4 CPU and 1 GPU" in too_wide and "at most 3 CPU and 2 GPU on a node" in too_wide
