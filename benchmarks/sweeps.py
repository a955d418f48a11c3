"""A sweep beside Ray's documented pattern: a Tune driver function that builds a TorchTrainer around the baseline.

Both train the EWT tagger on part of its data, with the same learning rates, epochs and ASHA rule, on two CPUs with one
worker a trial. The pattern's drivers are given no CPU, so that it too runs two trials at once and cannot deadlock.
"""

import runpy
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from timing import ROOT, Row, output_of, private_environment

import distseq

RATES = np.random.default_rng(0).permutation(np.geomspace(1e-4, 3e-2, 12)).round(6).tolist()
EPOCHS, SENTENCES = 3, {"train": 2000, "dev": 300}


def with_distseq(data: Path, storage: str) -> int:
    task = runpy.run_path(str(ROOT / "jobs/ewt_tagger.py"))["task"]
    train, valid = (data / f"ud_english_ewt/en_ewt-ud-{split}.conllu" for split in SENTENCES)
    search = {"learning_rate": distseq.Grid(RATES)}
    options = {"epochs": EPOCHS, "cache": f"{storage}/cache", "device": "cpu", "quiet": True}
    result = distseq.sweep(task, search=search, train=train, valid=valid, run=storage, **options)
    return sum(trial["validations"] for trial in result.trials)


def with_the_pattern(data: Path, storage: str) -> int:
    import baseline
    import ray.train
    import torch
    from ray import tune
    from ray.train.torch import TorchTrainer
    from ray.tune.integration.ray_train import TuneReportCallback

    def report(model: Any) -> None:
        with torch.no_grad():
            ray.train.report(model.eval().validate())
        model.train()

    def driver(config: dict[str, Any]) -> None:
        name, callbacks = tune.get_context().get_trial_id(), [TuneReportCallback()]
        run = ray.train.RunConfig(name=name, storage_path=storage, callbacks=callbacks)
        TorchTrainer(lambda: baseline.train(config, report), run_config=run).fit()

    fixed = {"workload": "tagger", "recipe": "tuned", "data": str(data), "workers": 1, "epochs": EPOCHS}
    asha = tune.schedulers.ASHAScheduler(max_t=EPOCHS, grace_period=1, reduction_factor=3)
    settings = tune.TuneConfig(metric="accuracy", mode="max", scheduler=asha, max_concurrent_trials=2)
    with ray.init(num_cpus=2, log_to_driver=False):  # without its dashboard, stopped trials would keep their workers
        results = tune.Tuner(
            tune.with_resources(driver, tune.PlacementGroupFactory([{"memory": 1}])),
            param_space=fixed | {"learning_rate": tune.grid_search(RATES)},
            tune_config=settings,
            run_config=tune.RunConfig(storage_path=storage, verbose=0),
        ).fit()
    assert not results.errors, results.errors
    return sum(result.metrics["training_iteration"] for result in results)


def rows(data: Path) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as part, private_environment() as environment:
        Path(part, "ud_english_ewt").mkdir()
        for split, count in SENTENCES.items():
            name = f"ud_english_ewt/en_ewt-ud-{split}.conllu"
            sentences = (data / name).read_text("utf-8").split("\n\n")[:count]
            Path(part, name).write_text("\n\n".join([*sentences, ""]), "utf-8")
        seconds, details = [], []
        for side in SIDES:
            started = time.perf_counter()
            epochs = output_of("benchmarks/sweeps.py", side, part, environment=environment)
            seconds.append(time.perf_counter() - started)
            details.append(f"{seconds[-1]:.0f} s for {epochs} epochs")
    yield Row("A sweep of 12 trials", f"Tune around TorchTrainer: {details[1]}", seconds[1] / seconds[0], 3, details[0])


SIDES = {"distseq": with_distseq, "pattern": with_the_pattern}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as storage:
        print(SIDES[sys.argv[1]](Path(sys.argv[2]), storage))
