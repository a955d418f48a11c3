"""The engine that runs work on Ray."""

from __future__ import annotations

import logging
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from typing import Any, TypeVar, cast

import ray
import torch
from ray import cloudpickle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from distseq.cluster.capacity import Request, local_cores
from distseq.cluster.discovery import has_cluster
from distseq.cluster.failures import caught, unwrapped
from distseq.cluster.frames import in_order
from distseq.cluster.session import connected, is_embedded
from distseq.errors import InputError
from distseq.options import Resources
from distseq.storage import Location
from distseq.training.engine import Engine, tune_process
from distseq.training.job import Link, Worker

T = TypeVar("T")


class RayEngine(Engine):
    """Connects at first need, so that bad input is refused before any Ray starts."""

    def __init__(self, resources: Resources, run: Location) -> None:
        self.on_cluster = has_cluster()
        # Home folders are rarely shared between nodes, but the run's folder has to be.
        super().__init__(resources, run.parent / ".distseq-cache" if self.on_cluster and not is_embedded() else None)
        self._cleanup = ExitStack()

    @cached_property
    def request(self) -> Request:
        """Asking for it connects to Ray."""
        workers = self.resources.workers or 1
        cpus = (workers[1] if isinstance(workers, tuple) else workers) * (self.resources.cpus_per_worker or 1)
        self._cleanup.enter_context(connected(embedded_cpus=max(cpus, local_cores())))
        request = Request.of(self.resources, embedded=not self.on_cluster)
        if is_embedded() and (shortage := request.shortage()):  # no node can join later
            raise InputError(shortage)
        return request

    def start(self) -> None:
        _ = self.request

    def map(self, function: Callable[[Any], T], items: Sequence[Any]) -> Iterable[T]:
        if not self.on_cluster or len(items) < 2:
            return super().map(function, items)
        return self._map_on_ray_data(function, items)

    def launch(self, function: Callable[[Worker], T], link: Link) -> T:
        request = self.request
        from distseq.cluster.train import launch  # Ray Train reads the session's environment as it is imported

        return launch(function, link, request, self.cache, self.resources.max_restarts)

    def serve(self, start: Callable[[torch.device], Callable[[Any], T]], items: Iterable[Any]) -> Iterator[T]:
        request, restarts = self.request, self.resources.max_restarts
        if shortage := request.shortage():
            raise InputError(shortage)
        needs: Any = {"num_cpus": request.cpus, "num_gpus": int(request.use_gpu)}
        server: Any = ray.remote(max_restarts=restarts, max_task_retries=restarts, **needs)(_Server)
        pickled = ray.put(cloudpickle.dumps(start))
        servers = [
            server.remote(pickled, request) for _ in range(max(min(request.most, request.places()), request.fewest))
        ]
        pending: deque[Any] = deque()
        try:
            for number, item in enumerate(items):
                pending.append(servers[number % len(servers)].call.remote(item))
                if len(pending) > 3 * len(servers):
                    yield unwrapped(ray.get(pending.popleft()))
            yield from (unwrapped(ray.get(result)) for result in pending)
        finally:
            for actor in servers:
                ray.kill(actor)

    def share(self, *locations: Location) -> None:
        """Refuses a folder, or a file of data, that a node which could do some of the work does not see."""
        if not self.on_cluster or not locations:
            return
        self.start()
        here = ray.get_runtime_context().get_node_id()
        nodes = [node for node in ray.nodes() if node["Alive"] and "CPU" in node["Resources"]]
        if not (others := [node for node in nodes if node["NodeID"] != here]):
            return
        with ExitStack() as markers:
            probes = [_probe(location, markers) for location in locations]
            look = ray.remote(num_cpus=0)(_sizes)
            pinned = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in others)
            theirs = ray.get([look.options(scheduling_strategy=node).remote(probes) for node in pinned])
            ours = _sizes(probes)
        for node, sizes in zip(others, theirs, strict=True):
            for location, probe, size, own in zip(locations, probes, sizes, ours, strict=True):
                if size != own:
                    cure = "Put the data in" if probe is location else "Give --run and --cache"
                    raise InputError(
                        f"the node {node['NodeManagerAddress']} cannot see {location}. {cure} a folder that is mounted "
                        "at the same path on every node, or an s3:// or gs:// URI that every node may read"
                    )

    def close(self) -> None:
        self._cleanup.close()

    def _map_on_ray_data(self, function: Callable[[Any], T], items: Sequence[Any]) -> Iterator[T]:
        self.start()
        import ray.data

        logging.getLogger("ray.data").setLevel(logging.ERROR)
        pickled = [{"pickle": cloudpickle.dumps(item)} for item in items]
        results = in_order(ray.data.from_items(pickled, override_num_blocks=len(items))).map(partial(_apply, function))
        results.context.enable_progress_bars = False
        for row in results.iter_rows():
            yield unwrapped(cloudpickle.loads(row["pickle"]))


def _probe(location: Location, markers: ExitStack) -> Location:
    """The file itself; for a folder a new file in it, since another node may have its own folder of that name."""
    if location.info().is_file:
        return location
    marker = location / f".visible-{uuid.uuid4().hex}"
    markers.callback(marker.delete)
    marker.write(b"")
    return marker


def _sizes(files: list[Location]) -> list[int | None]:
    def size(file: Location) -> int | None:
        with suppress(OSError):
            return cast(int | None, file.info().size)
        return None

    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(size, files))


def _apply(function: Callable[[Any], Any], row: dict[str, bytes]) -> dict[str, bytes]:
    return {"pickle": cloudpickle.dumps(caught("reading the data", function, cloudpickle.loads(row["pickle"])))}


class _Server:
    def __init__(self, start: bytes, request: Request) -> None:
        tune_process(request.cpus)
        device = torch.device("cuda" if request.use_gpu else "cpu")
        self._function = caught("a worker", lambda: cloudpickle.loads(start)(device))

    def call(self, item: Any) -> Any:
        return caught("a worker", lambda: unwrapped(self._function)(item))
