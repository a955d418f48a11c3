"""How many workers to ask Ray for, and whether the cluster can ever supply them."""

from __future__ import annotations

import json
import time
import warnings
from dataclasses import dataclass

import ray
from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.experimental.internal_kv import _internal_kv_get

from distseq.errors import InputError
from distseq.options import Resources

# How long a shortage may last: for nodes that are still joining, and for an autoscaler to react.
GRACE_SECONDS = 30


@dataclass(frozen=True)
class Request:
    fewest: int
    most: int
    cpus: int  # for each worker
    use_gpu: bool

    @staticmethod
    def of(resources: Resources, *, embedded: bool) -> Request:
        """On a cluster, returns once there are nodes for the fewest workers, and raises if there never will be."""
        use_gpu = resources.device == "cuda" or (resources.device == "auto" and "GPU" in ray.cluster_resources())
        workers = resources.workers
        if workers is None:
            workers = max(Request(1, 1, resources.cpus_per_worker or 1, use_gpu).places(), 1)
        fewest, most = workers if isinstance(workers, tuple) else (workers, workers)
        cpus = resources.cpus_per_worker or (max(local_cores() // most, 1) if embedded else 1)
        request = Request(fewest, most, cpus, use_gpu)
        if not embedded and request.places() < fewest:
            request._await_nodes()
        return request

    @property
    def per_worker(self) -> dict[str, float]:
        return {"CPU": self.cpus} | ({"GPU": 1} if self.use_gpu else {})

    def places(self) -> int:
        """How many such workers the live nodes could hold if nothing else ran."""
        return sum(self._fit(node) for node in _live_nodes())

    def shortage(self) -> str | None:
        """What is missing, if the live nodes cannot meet the request and no others are on their way."""
        if self.places() >= self.fewest or _is_growing():
            return None
        nodes = _live_nodes()
        total = {name: sum(node.get(name, 0) for node in nodes) for name in self.per_worker}
        largest = {name: max(node.get(name, 0) for node in nodes) for name in self.per_worker}
        cures = {
            "fewer --workers": self.places() > 0,
            "fewer --cpus-per-worker": self.cpus > 1 and total.get("GPU") != 0,
            "--device cpu": self.use_gpu,
        }
        return (
            f"{self.fewest} {'workers need' if self.fewest > 1 else 'worker needs'} {_spelled(self.per_worker)}"
            f"{' each' * (self.fewest > 1)}, but the cluster has room for {self.places()}: it has {_spelled(total)}"
            f"{f', at most {_spelled(largest)} on a node' * (largest != total)}. "
            f"Add nodes{''.join(f', or use {cure}' for cure, helps in cures.items() if helps)}"
        )

    def _await_nodes(self) -> None:
        """Autoscalers do not publish their limits. The one way to learn them is to ask, and see whether nodes come."""
        warnings.warn(
            f"the cluster has room for {self.places()} of {self.fewest} workers; waiting for nodes", stacklevel=1
        )
        demand = ray.util.placement_group([self.per_worker] * self.fewest)
        try:
            hopeful_at = time.monotonic()
            while self.places() < self.fewest:
                if (shortage := self.shortage()) is None:
                    hopeful_at = time.monotonic()
                elif time.monotonic() - hopeful_at > GRACE_SECONDS:
                    raise InputError(shortage)
                time.sleep(0.5)
        finally:
            ray.util.remove_placement_group(demand)

    def _fit(self, available: dict[str, float]) -> int:
        return int(min(available.get(name, 0) // amount for name, amount in self.per_worker.items()))


def local_cores() -> int:
    """Within the limits of a container."""
    return max(int(ray._private.utils.get_num_cpus()), 1)


def _live_nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _is_growing() -> bool:
    """Whether an autoscaler has asked for nodes that have not joined yet. Ray has two, which report apart."""
    if is_autoscaler_v2():
        status = get_cluster_status(ray.get_runtime_context().gcs_address)
        return bool(status.pending_launches or status.pending_nodes)
    report = json.loads(_internal_kv_get(DEBUG_AUTOSCALING_STATUS) or "{}").get("autoscaler_report") or {}
    return bool(report.get("pending_launches") or report.get("pending_nodes"))


def _spelled(resources: dict[str, float]) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in resources.items())
