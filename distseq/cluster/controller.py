"""What runs inside Ray Train's controller. Nothing here imports torch, which that process would have to wait for."""

from __future__ import annotations

import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray import cloudpickle
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.execution.callback import ControllerCallback, WorkerGroupCallback
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy


class NoDatasets(WorkerGroupCallback):
    def before_init_train_context(self, workers: list[Any]) -> dict[str, list[Any]]:
        return {"dataset_shard_provider": [None] * len(workers)}


class Introduction(ControllerCallback):
    """Hands the driver the controller, since fit() offers no other way to abort a run."""

    def __init__(self, mailbox: Any) -> None:
        self.mailbox = mailbox

    def after_controller_start(self, train_run_context: Any) -> None:
        # As bytes, or the mailbox would spend seconds importing Ray Train.
        actor = cloudpickle.dumps(ray.get_runtime_context().current_actor)
        self.mailbox.post.remote([{"kind": "controller", "actor": actor}])


class FixedCluster(FixedScalingPolicy):
    """Starts no actor to ask an autoscaler for nodes."""

    def after_controller_start(self, train_run_context: Any) -> None:
        pass

    def _maybe_send_resource_request(self) -> None:
        pass


@dataclass
class LoopbackConfig(BackendConfig):
    """In place of TorchConfig. The ranks meet in a file, because torch's TCP store listens on every interface."""

    backend: str
    folder: str

    @property
    def backend_cls(self) -> type[Backend]:
        return _LoopbackBackend


class _LoopbackBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: LoopbackConfig) -> None:
        worker_group.execute(_join, backend_config.backend, Path(backend_config.folder, uuid.uuid4().hex).as_uri())


def _join(backend: str, meeting: str) -> None:
    from ray.train.torch.config import _set_torch_distributed_env_vars, _setup_torch_process_group

    context = ray.train.get_context()
    _set_torch_distributed_env_vars()
    _setup_torch_process_group(backend, context.get_world_rank(), context.get_world_size(), meeting)
