"""Ray nodes that are separate machines as far as Ray can tell: each has its own network, mounts and processes.

Their network leads nowhere else, and when a node's first process ends, the kernel ends the rest.
"""

import os
import secrets
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

IS_ROOT = sys.platform == "linux" and os.geteuid() == 0
AS_ROOT = [] if IS_ROOT else ["--user", "--map-root-user"]
UNSHARE = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
RAY = "python -m ray.scripts.scripts"


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.1)
    return result


class Node:
    def __init__(self, cluster, name, address, prefix):
        self.cluster, self.name, self.address = cluster, name, address
        self._holder = subprocess.Popen([*prefix, "sh", "-c", "echo; exec cat"], stdin=-1, stdout=-1)
        cluster.cleanup.callback(self.kill)
        assert self._holder.stdout.readline()
        [self._first] = psutil.Process(self._holder.pid).children()
        # Or the cable would go with a killed node's network, and take the other node's address along.
        cluster.cleanup.callback(os.close, os.open(f"/proc/{self._first.pid}/ns/net", os.O_RDONLY))
        self.run("ip link set lo up && mount -t tmpfs tmpfs /dev/shm")

    def enter(self, *namespaces):
        user = [] if IS_ROOT else ["--user", "--preserve-credentials"]
        return ["nsenter", f"--target={self._first.pid}", *user, *namespaces]

    def spawn(self, command, **variables):
        """Returns a function that waits for the command, and gives its exit status and output."""
        log = self.cluster.cleanup.enter_context(tempfile.TemporaryFile("w+", newline=""))  # noqa: SIM115
        shell = ["sh", "-c", f"cd {shlex.quote(str(self.cluster.folder))} && {command}"]
        process = subprocess.Popen(
            [*self.enter("--net", "--mount", "--pid"), *shell],
            env=self.cluster.environment | variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )

        def finish(seconds=300):
            with suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
            log.seek(0)
            assert process.returncode is not None, f"{command} is still running:\n{log.read()}"
            return subprocess.CompletedProcess(command, process.returncode, log.read())

        finish.is_done = lambda: process.poll() is not None
        return finish

    def run(self, command, **variables):
        done = self.spawn(command, **variables)()
        assert done.returncode == 0, done.stdout
        return done.stdout

    def start_ray(self, options, **variables):
        place = f"--node-ip-address {self.address} --temp-dir {self.cluster.folder / self.name}"
        self.run(f"{RAY} start {place} --object-store-memory 100000000 --num-gpus 0 {options}", **variables)

    def kill(self):
        if self._holder.poll() is None:
            self._holder.communicate()  # at the end of its input `cat` exits, and the rest get SIGKILL


class Cluster:
    """Two machines on one cable. They have every installed package but distseq, and no Ray running yet."""

    def __init__(self, cleanup):
        self.cleanup = cleanup
        self.folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ray")))  # sockets need short paths
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")  # or the head asks the cloud metadata addresses
        self.environment = {
            "PATH": f"{_python_without_distseq(self.folder / 'python')}:{os.environ['PATH']}",
            "HOME": str(self.folder),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",
            "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # it would ask the cloud's metadata service
            "RAY_prestart_worker_first_driver": "0",  # idle workers would lack the job's environment, and go unused
            "RAY_enable_worker_prestart": "0",
            "RAY_raylet_start_wait_time_s": "120",  # for a busy machine
            "GLOO_SOCKET_IFNAME": "eth0",
            "OMP_NUM_THREADS": "1",
            "NUMBA_DISABLE_JIT": "1",  # every upload of the source would compile the kernels again
        }
        self.head = Node(self, "head", "192.0.2.1", [UNSHARE[0], *AS_ROOT, *UNSHARE[1:]])
        self.worker = Node(self, "worker", "192.0.2.2", [*self.head.enter("--net"), *UNSHARE])
        cable = f"ip link add eth0 type veth peer name eth0 netns {self.worker._first.pid}"
        subprocess.run([*self.head.enter("--net"), *cable.split()], check=True)
        for node in (self.head, self.worker):
            node.run(f"ip address add {node.address}/24 dev eth0 && ip link set eth0 up")
            node.run("ip route add default dev eth0")  # Ray finds its own address by this route
            node.run("mount --bind /dev/null /etc/resolv.conf")  # or every look-up of a name waits for a timeout


@contextmanager
def two_machines():
    probe = [UNSHARE[0], *AS_ROOT, *UNSHARE[1:], "ip", "link", "add", "type", "veth"]
    if (
        not all(map(shutil.which, ["unshare", "nsenter", "ip"]))
        or subprocess.run(probe, capture_output=True).returncode
    ):
        pytest.skip("needs Linux network namespaces: iproute2, and root or unprivileged user namespaces")
    with ExitStack() as cleanup:
        yield Cluster(cleanup)


def _python_without_distseq(folder):
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "distseq" not in entry.name:
            (packages / entry.name).symlink_to(entry)
    return folder / "bin"
