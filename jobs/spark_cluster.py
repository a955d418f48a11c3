"""Starts Ray on a Spark cluster's executors, and trains the built-in tagger there from DataFrames.

--data is a folder with train.parquet and valid.parquet. Run it with spark-submit. Three more flags size Ray:
--nodes (1), and for each node --node-cpus (1) and --node-gpus (0). Leave Spark a core, to compute the DataFrames.
"""

import argparse
import os
import posixpath
import secrets
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pyspark.sql import DataFrame, SparkSession
from ray.util.spark import setup_ray_cluster, shutdown_ray_cluster
from ray.util.spark.utils import get_max_num_concurrent_tasks

import distseq


def frames(spark: SparkSession, folder: str) -> dict[str, DataFrame]:
    """Any query can stand here. A run resumes only on the same rows in the same order, so sort after a join."""
    return {name: spark.read.parquet(posixpath.join(folder, f"{name}.parquet")) for name in ("train", "valid")}


@contextmanager
def ray_on(spark: SparkSession, nodes: int, node_cpus: int, node_gpus: int) -> Iterator[None]:
    """The head runs beside Spark's driver, and each node in a Spark task. distseq finds them through RAY_ADDRESS."""
    context = spark.sparkContext
    # Ray demands a token but does not pass it on. As a Spark setting, it would be kept with the application's others.
    context.environment["RAY_AUTH_TOKEN"] = os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    is_local = context.master.partition("[")[0] == "local"  # which cannot size a task: a node gets one task's share
    setup_ray_cluster(
        max_worker_nodes=nodes,
        num_cpus_worker_node=None if is_local else node_cpus,
        num_gpus_worker_node=None if is_local else node_gpus,
        head_node_options={"include_dashboard": False},  # it would listen on every interface
    )
    try:
        # Spark would wait for a core for ever. Only now is it certain that the executors have registered.
        task_cpus = int(spark.conf.get("spark.task.cpus", "1"))
        spare = get_max_num_concurrent_tasks(context, None) * task_cpus - nodes * (task_cpus if is_local else node_cpus)
        if spare < task_cpus and spark.conf.get("spark.dynamicAllocation.enabled", "false") != "true":
            raise distseq.InputError("Ray leaves Spark no core to compute the DataFrames. Lower --nodes or --node-cpus")
        yield
    finally:
        shutdown_ray_cluster()


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag, default in {"--nodes": 1, "--node-cpus": 1, "--node-gpus": 0}.items():
        parser.add_argument(flag, type=int, default=default)
    size, sys.argv[1:] = parser.parse_known_args()

    with ExitStack() as cleanup:

        def data(folder: str) -> dict[str, DataFrame]:
            spark = cleanup.enter_context(SparkSession.builder.appName("distseq").getOrCreate())
            found = frames(spark, folder)  # first, so that a wrong path fails before Ray starts
            cleanup.enter_context(ray_on(spark, **vars(size)))
            return found

        distseq.main("tagger", data)


if __name__ == "__main__":
    main()
