"""Runs a job and then its hand-tuned PyTorch baseline, and prints the best epoch's tokens a second for each.

DIR holds the folders ud_english_ewt, movie_reviews and ptb; docs/results.md says where to get them.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
JOBS = {
    "tagger": ("ewt_tagger.py", "ud_english_ewt"),
    "documents": ("reviews_classifier.py", "movie_reviews"),
    "lm": ("ptb_lm.py", "ptb"),
}


def output_of(script: Path, *arguments: object) -> dict:
    command = [sys.executable, script, *map(str, arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=JOBS)
    parser.add_argument("--data", required=True, type=Path, metavar="DIR")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--baseline-epochs", type=int, default=2)
    parser.add_argument("--run", type=Path, help="a new folder in which to keep the job's run")
    options = parser.parse_args()
    script, folder = JOBS[options.workload]
    with tempfile.TemporaryDirectory() as scratch:
        run = options.run or Path(scratch)
        flags = ["--run", run, "--workers", options.workers, "--epochs", options.epochs, "--cpus-per-worker", 1]
        ours = output_of(HERE.parent / "jobs" / script, "--data", options.data / folder, "--device", "cpu", *flags)
        records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        speed = max(record.get("tokens_per_second", 0) for record in records)
    flags = ["--data", options.data, "--workers", options.workers, "--epochs", options.baseline_epochs]
    theirs = output_of(HERE / "baseline.py", options.workload, "tuned", *flags)
    ratio = round(speed / theirs["tokens_per_second"], 2)
    print(json.dumps({"ratio": ratio, "distseq": {"tokens_per_second": speed, **ours["valid"]}, "baseline": theirs}))


if __name__ == "__main__":
    main()
