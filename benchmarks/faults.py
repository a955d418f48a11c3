"""Kills training with SIGKILL at seeded random moments, and checks that it ends exactly like an unbroken run.

    python benchmarks/faults.py --kills 50

The victims are the driver, a Ray worker, and whichever process is in the middle of writing a checkpoint.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

POLL_SECONDS = 0.001
# What each kill may let pass; a run is made long enough to take them all.
STEPS_A_KILL = 40
STEPS_OF_ORPHANS = 200  # Ray workers go on until they notice that their driver is gone


class Training:
    """One command, which is started again whenever its driver has been killed."""

    def __init__(self, data: Path, run: Path, workers: int, steps: int) -> None:
        self.run, self.workers = run, workers
        options = {"train": data / "train.jsonl", "valid": data / "valid.jsonl", "run": run, "workers": workers}
        options |= {"input": "tokens", "target": "tags", "hidden": 32, "batch-tokens": 128, "cpus-per-worker": 1}
        options |= {"epochs": 1000, "max-steps": steps, "checkpoint-every": 7, "log-every": 1, "max-restarts": 100}
        flags = [f"--{name}={value}" for name, value in options.items()]
        self.command = [sys.executable, "-m", "distseq", "train", "tagger", "--device=cpu", "--quiet", *flags]
        self.start()

    def start(self) -> None:
        self.driver = psutil.Popen(self.command, stdout=subprocess.DEVNULL)

    def wait_for(self, condition) -> None:
        while not condition():
            if self.driver.poll() is not None:
                raise RuntimeError(f"the run ended with status {self.driver.returncode} before its next kill")
            time.sleep(POLL_SECONDS)

    def pass_steps(self, count: int) -> None:
        """Waits until the log, which a resume winds back, has grown by about `count` steps."""
        log, grown = self.run / "metrics.jsonl", [0, None]

        def has_grown() -> bool:
            size = log.stat().st_size if log.exists() else 0
            grown[:] = grown[0] + max(size - (size if grown[1] is None else grown[1]), 0), size
            return grown[0] >= 140 * count

        self.wait_for(has_grown)

    def ray_workers(self) -> list[psutil.Process]:
        found = []
        for process in self.driver.children(recursive=True):
            with suppress(psutil.Error):
                found += [process] * ("RayTrainWorker" in " ".join(process.cmdline()))
        return found

    def writer(self) -> psutil.Process:
        """The process that holds the writer's lock: rank 0."""
        candidates = self.ray_workers() if self.workers else [self.driver]
        return next(one for one in candidates if any(file.path.endswith(".writer.lock") for file in one.open_files()))

    def is_saving(self) -> bool:
        with suppress(FileNotFoundError, ValueError):
            return any(max((self.run / "checkpoints").iterdir()).glob(".draft-*"))
        return False

    def kill(self, victim: str, rng: random.Random) -> None:
        self.pass_steps(rng.randint(2, STEPS_A_KILL // 2))
        targets = {"driver": lambda: self.driver, "worker": lambda: rng.choice(self.ray_workers()), "save": self.writer}
        target = targets[victim]()
        if victim == "save":
            self.wait_for(lambda: self.frozen_while_saving(target))
        else:
            time.sleep(rng.uniform(0, 0.02))
        doomed = self.ray_workers()
        target.kill()
        if target is self.driver:
            self.driver.wait()
            self.start()
        self.wait_for(lambda: not any(map(is_alive, doomed)))  # or their last steps would pass for a resume

    def frozen_while_saving(self, writer: psutil.Process) -> bool:
        """Stops the writer and looks again, so that the kill is sure to land inside a save."""
        if not self.is_saving():
            return False
        writer.suspend()
        time.sleep(0.01)
        if not (caught := self.is_saving()):
            writer.resume()
        return caught

    def result(self) -> dict[str, object]:
        """The log without its timings, and the bytes of the last checkpoint's weights and optimiser state."""
        if status := self.driver.wait():
            raise RuntimeError(f"the run ended with status {status}")
        lines = (self.run / "metrics.jsonl").read_text().splitlines()
        log = [
            {name: value for name, value in json.loads(line).items() if name != "tokens_per_second"} for line in lines
        ]
        last = max((self.run / "checkpoints").iterdir())
        return {"metrics.jsonl": log} | {file.name: file.read_bytes() for file in last.glob("*.safetensors")}


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def write_data(folder: Path, rng: random.Random) -> None:
    for name, count in (("train", 300), ("valid", 20)):
        rows = ([rng.randrange(50) for _ in range(rng.randint(1, 20))] for _ in range(count))
        records = ({"tokens": [f"w{n}" for n in row], "tags": [f"t{(n + row[0]) % 5}" for n in row]} for row in rows)
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def differences(victims: list[str], workers: int, folder: Path, seed: int) -> list[str]:
    """Trains once through these kills and once unbroken, and names the files that differ."""
    rng, steps, results = random.Random(seed), STEPS_A_KILL * (len(victims) + 2), []
    steps += STEPS_OF_ORPHANS * victims.count("driver") * bool(workers)
    write_data(folder, rng)
    for name, kills in (("unbroken", []), ("killed", rng.sample(victims, len(victims)))):
        training = Training(folder, folder / name, workers, steps)
        try:
            for victim in kills:
                training.kill(victim, rng)
            results.append(training.result())
        finally:
            with suppress(psutil.NoSuchProcess):
                training.driver.kill()
    return [name for name in results[0] | results[1] if results[0].get(name) != results[1].get(name)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=50, help="over both runs; 3 in 10 are made on Ray")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    on_ray, failed = round(0.3 * options.kills), False
    plans = {0: (["driver", "save"], options.kills - on_ray), 2: (["worker", "driver", "save", "worker"], on_ray)}
    for workers, (kinds, count) in plans.items():
        victims = (kinds * count)[:count]
        with tempfile.TemporaryDirectory() as folder:
            different = differences(victims, workers, Path(folder), options.seed)
        print(json.dumps({"workers": workers, "kills": Counter(victims), "differs_in": different}), flush=True)
        failed |= bool(different)
    sys.exit(failed)


if __name__ == "__main__":
    main()
