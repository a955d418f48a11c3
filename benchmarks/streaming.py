"""Streams a small and a ten times larger Parquet corpus through encoding and loading, and checks how the cost grows.

    python benchmarks/streaming.py [--tokens 20000000] [--folder DIR]

Linux only. Every phase runs in new processes. Times are CPU seconds of all threads; run nothing else
meanwhile. Peak memory and the bytes read are the kernel's own counts. The exit status is 1 if a target is missed.
"""

import argparse
import json
import multiprocessing
import os
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist

from distseq.api.reading import open_corpus
from distseq.data.columns import Columns
from distseq.data.encoding import Encoder
from distseq.data.loader import RowLoader
from distseq.data.shards import encode_shards
from distseq.group import Group
from distseq.options import Resources, RunOptions
from distseq.read_options import ReadOptions
from distseq.training.engine import Engine, tune_process

WORDS, TAGS, MEAN_LENGTH = 50_000, 17, 20
FILES, GROUPS_PER_FILE = 4, 5  # of the small corpus


def write_file(path, tokens, seed):
    """Sentences of text: words that follow Zipf's law, and a tag for each."""
    rng = np.random.default_rng(seed)
    names = {"tokens": [f"word{n}" for n in range(WORDS)], "tags": [f"TAG{n}" for n in range(TAGS)]}
    ends = rng.geometric(1 / MEAN_LENGTH, tokens // 10).cumsum()
    bounds = np.concatenate([[0], ends[ends < tokens], [tokens]]).astype(np.int32)
    words = (WORDS ** rng.random(tokens, np.float32)).astype(np.int32) - 1
    columns = {
        name: pa.ListArray.from_arrays(bounds, pa.DictionaryArray.from_arrays(ids, names[name]))
        for name, ids in {"tokens": words, "tags": words % TAGS}.items()
    }
    # Without Arrow's own schema, the file reads back as plain strings, like one from Spark.
    pq.write_table(pa.table(columns), path, row_group_size=len(bounds) // GROUPS_PER_FILE + 1, store_schema=False)


@contextmanager
def measuring():
    tune_process(1)
    pa.array([0]).to_numpy()  # Arrow imports pandas at first use, which is no part of the work
    cost, process = {"idle_mib": peak_mib()}, psutil.Process()
    started, read = time.process_time(), process.io_counters().read_chars
    yield cost
    cost["cpu_seconds"] = round(time.process_time() - started, 2)
    cost |= {"peak_mib": peak_mib(), "bytes_read": process.io_counters().read_chars - read}


def peak_mib():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1024


def encode(files, cache):
    with measuring() as cost:
        corpus = open_corpus(files, ReadOptions(), Engine(Resources(cache=str(cache))))
        columns = Columns(corpus)
        shards = encode_shards(corpus, Encoder((columns.tokens("tokens"),), (columns.labels("tags"),)))
    return shards, cost


def load(shards, rank=0, size=1, meeting=None):
    """One epoch as the trainer takes it, down to the int64 tensors that a model gets."""
    if size > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", meeting.as_uri(), rank=rank, world_size=size)
    with measuring() as cost:
        loader = RowLoader(shards, Group.current(), batch_tokens=RunOptions().batch_tokens * size, seed=0)
        cost["steps"], cost["tokens"] = loader.steps_per_epoch, 0
        for step in loader.epoch(0):
            words, _ = (value.to(torch.int64) for value in step.share.values)
            cost["tokens"] += words.flat.size(0)
    Group.current().barrier()
    return cost


def in_new_processes(function, *calls):
    with ProcessPoolExecutor(len(calls), multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(function, *zip(*calls, strict=True)))


def measure(folder, tokens):
    files = [folder / f"part-{number:03}.parquet" for number in range(10 * FILES)]
    results = {}
    for name, count in {"small": FILES, "large": 10 * FILES}.items():
        for seed, file in enumerate(files[:count]):
            if not file.exists():
                write_file(file, tokens // FILES, seed)
        [(shards, encoding)] = in_new_processes(encode, (files[:count], folder / f"cache-{name}"))
        [loading] = in_new_processes(load, (shards,))
        assert loading["tokens"] == count * (tokens // FILES)
        shard_bytes = sum(shard.bytes for shard in shards.shards)
        results[name] = {"encoding": encoding, "loading": loading, "shard_bytes": shard_bytes}
        for size in (2, 3) if name == "small" else ():
            ranks = in_new_processes(load, *((shards, rank, size, folder / f"meet-{size}") for rank in range(size)))
            assert sum(rank["tokens"] for rank in ranks) == shards.tokens
            results[name][f"{size} workers"] = ranks
        print(name, json.dumps(results[name]), file=sys.stderr, flush=True)
    return results["small"], results["large"]


def figures(small, large):
    """Each figure with the least and the most that it may be."""
    for phase in ("encoding", "loading"):
        yield f"{phase}: peak memory, large / small", large[phase]["peak_mib"] / small[phase]["peak_mib"], 0, 1.2
        yield f"{phase}: time, large / small", large[phase]["cpu_seconds"] / small[phase]["cpu_seconds"], 0, 11
    for name, loading in {"small": small["loading"], "large": large["loading"]}.items():
        yield (
            f"loading {name}: million tokens a CPU second",
            loading["tokens"] / loading["cpu_seconds"] / 1e6,
            5,
            np.inf,
        )
    for workers in ("2 workers", "3 workers"):
        read = sum(rank["bytes_read"] for rank in small[workers])
        yield f"{workers}: bytes read / bytes of shards", read / small["shard_bytes"], 1, 1.25


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=20_000_000, help="in the small corpus")
    parser.add_argument("--folder", help="where to put the temporary files, about 2.5 GB")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        found = list(figures(*measure(Path(folder).absolute(), arguments.tokens)))
    for name, value, least, most in found:
        print(f"{name:48}{value:8.3f}  {'ok' if least <= value <= most else 'MISSED'}")
    sys.exit(not all(least <= value <= most for _, value, least, most in found))


if __name__ == "__main__":
    main()
