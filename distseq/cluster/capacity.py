"""How many workers to ask Ray for, and whether the cluster can ever supply them."""

from __future__ import annotations

from dataclasses import dataclass

import ray

from distseq.options import Resources


@dataclass(frozen=True)
class Request:
    fewest: int
    most: int
    cpus: int  # for each worker
    use_gpu: bool

    @staticmethod
    def of(resources: Resources, *, embedded: bool) -> Request:
        use_gpu = resources.device == "cuda" or (resources.device == "auto" and _largest_size().get("GPU", 0) > 0)
        workers = resources.workers
        if workers is None:
            workers = max(Request(1, 1, resources.cpus_per_worker or 1, use_gpu).places(), 1)
        fewest, most = workers if isinstance(workers, tuple) else (workers, workers)
        return Request(
            fewest, most, resources.cpus_per_worker or (max(local_cores() // most, 1) if embedded else 1), use_gpu
        )

    @property
    def per_worker(self) -> dict[str, float]:
        return {"CPU": self.cpus} | ({"GPU": 1} if self.use_gpu else {})

    def places(self) -> int:
        """How many such workers the live nodes could hold if nothing else ran."""
        return sum(self._fit(node["Resources"]) for node in ray.nodes() if node["Alive"])

    def shortage(self) -> str | None:
        """What is missing, if neither the live nodes nor the autoscaler can meet the request."""
        if max(self.places(), self._fit(_autoscaler_limits())) >= self.fewest:
            return None
        each = " and ".join(f"{amount} {name}" for name, amount in self.per_worker.items())
        size = " and ".join(f"{_largest_size().get(name, 0):g} {name}" for name in self.per_worker)
        return (
            f"{self.fewest} workers need {each} each, but the cluster has room for {self.places()}: it has {size} "
            f"at most. Ask for fewer --workers{' or --device cpu' * self.use_gpu}, or add nodes"
        )

    def _fit(self, available: dict[str, float]) -> int:
        return int(min(available.get(name, 0) // amount for name, amount in self.per_worker.items()))


def local_cores() -> int:
    """Within the limits of a container."""
    return max(int(ray._private.utils.get_num_cpus()), 1)


def _autoscaler_limits() -> dict[str, float]:
    return ray._private.state.state.get_max_resources_from_cluster_config() or {}


def _largest_size() -> dict[str, float]:
    now, limits = ray.cluster_resources(), _autoscaler_limits()
    return {name: max(now.get(name, 0), limits.get(name, 0)) for name in now | limits}
