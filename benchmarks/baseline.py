"""What people run today instead of distseq: PyTorch DDP under Ray Train, in two recipes.

standard  the tutorials' way: shuffled rows, padded batches, packed RNNs, default Adam.
tuned     an expert's way: length-bucketed batches collated ahead of time, dense (oneDNN) RNN
          calls, no padded words or sentences, fused Adam.

    python benchmarks/baseline.py tagger tuned --data DIR --workers 2 --epochs 2

DIR holds the folders ud_english_ewt, movie_reviews and ptb; docs/results.md says where to get them.
The last line printed is JSON. tokens_per_second is the best epoch's real training tokens over its
wall time, all workers together, fp32, one thread a worker. --workers 0 runs in this process.
"""

import argparse
import collections
import json
import math
import os
import random
import tempfile
import time
from pathlib import Path

import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # lengths stay on the host


def index(items, min_count=1):
    """Token -> id; 0 is kept for unknown tokens."""
    counts = collections.Counter(items)
    return {t: i for i, t in enumerate((t for t, n in counts.items() if n >= min_count), 1)}


def pad(rows):
    padded = pad_sequence([torch.as_tensor(r) for r in rows], batch_first=True)
    return padded.to(DEVICE), torch.tensor([len(r) for r in rows])


def mask_of(lengths, steps):
    return (torch.arange(steps) < lengths[:, None]).to(DEVICE)


def length_groups(rows, groups):
    """Rows padded in `groups` chunks of like length, and the index that restores their order."""
    order = torch.tensor([len(r) for r in rows]).argsort()
    return [pad([rows[i] for i in part.tolist()]) for part in order.chunk(groups)], order.argsort()


def regroup(flat, lengths):
    return pad_sequence(flat.split(lengths.tolist()), batch_first=True)


class BiRNN(nn.Module):
    def __init__(self, cell, inputs, hidden, tuned):
        super().__init__()
        self.tuned = tuned
        self.rnns = nn.ModuleList(
            cell(inputs, hidden, batch_first=True, bidirectional=not tuned) for _ in range(1 + tuned)
        )

    def forward(self, x, lengths):
        if not self.tuned:
            packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
            return pad_packed_sequence(self.rnns[0](packed)[0], True, total_length=x.size(1))[0]
        t = torch.arange(x.size(1))
        mirrored = torch.where(t < lengths[:, None], lengths[:, None] - 1 - t, t)
        order = (mirrored + x.size(1) * torch.arange(len(x))[:, None]).flatten().to(DEVICE)

        def flip(y):
            return y.flatten(0, 1).index_select(0, order).view_as(y)

        return torch.cat([self.rnns[0](x)[0], flip(self.rnns[1](flip(x))[0])], -1)


class Rows(nn.Module):
    """A workload whose rows are independent. Subclasses give size, collate, forward and score."""

    rows_per_step: int

    def optimizer(self):
        return torch.optim.Adam(self.parameters(), 2e-3, fused=self.tuned or None)

    def batches(self, epoch, rank, world):
        rng = random.Random(epoch)
        rows = rng.sample(self.train_rows, len(self.train_rows))
        if not self.tuned:  # collated inside the timed loop, as a DataLoader does
            mine, n = rows[: len(rows) // world * world][rank::world], self.rows_per_step // world
            return (self.collate(mine[i : i + n]) for i in range(0, len(mine), n))
        rows.sort(key=self.size)
        budget = self.tokens / len(rows) * self.rows_per_step
        steps, used = [[]], 0
        for row in rows:
            if used >= budget:
                steps.append([])
                used = 0
            steps[-1].append(row)
            used += self.size(row)
        rng.shuffle(steps)
        return [self.collate(step[rank::world]) for step in steps if len(step) >= world]

    def validate(self):
        rows = self.valid_rows
        scores = [self.score(self.collate(rows[i : i + 32])) for i in range(0, len(rows), 32)]
        return {"accuracy": sum(s[0] for s in scores) / sum(s[1] for s in scores)}


class Tagger(Rows):
    """UD English EWT, UPOS: words (100) + character BiLSTM (32 -> 2x64), BiLSTM 2x256, CRF."""

    rows_per_step = 64  # about 1,044 tokens

    def __init__(self, tuned, data):
        from torchcrf import CRF

        super().__init__()
        self.tuned = tuned
        train, valid = (self.read(data, split) for split in ("train", "dev"))
        words = index((w for s in train for w, _ in s), 2)
        chars = index(c for s in train for w, _ in s for c in w)
        tags = index(t for s in train for _, t in s)
        self.train_rows, self.valid_rows = (
            [[(words.get(w, 0), [chars.get(c, 0) for c in w], tags[t] - 1) for w, t in s] for s in split]
            for split in (train, valid)
        )
        self.tokens = sum(map(len, train))
        self.words, self.chars = nn.Embedding(len(words) + 1, 100), nn.Embedding(len(chars) + 1, 32)
        self.spelling, self.context = BiRNN(nn.LSTM, 32, 64, tuned), BiRNN(nn.LSTM, 228, 256, tuned)
        self.drop, self.out = nn.Dropout(0.3), nn.Linear(512, len(tags))
        self.crf = CRF(len(tags), batch_first=True)

    @staticmethod
    def read(data, split):
        text = (data / f"ud_english_ewt/en_ewt-ud-{split}.conllu").read_text("utf-8")
        blocks = ([line.split("\t") for line in b.split("\n")] for b in text.strip().split("\n\n"))
        return [[(f[1], f[3]) for f in block if f[0].isdigit()] for block in blocks]

    size = staticmethod(len)

    def collate(self, rows):
        words, lengths = pad([[t[0] for t in s] for s in rows])
        spellings = length_groups([t[1] for s in rows for t in s], 3 if self.tuned else 1)
        return words, lengths, spellings, pad([[t[2] for t in s] for s in rows])[0]

    def emissions(self, words, lengths, spellings):
        finals = []
        for chars, n in spellings[0]:
            y = self.spelling(self.chars(chars), n)
            finals.append(torch.cat([y[torch.arange(len(n)), n - 1, :64], y[:, 0, 64:]], -1))
        x = torch.cat([self.words(words), regroup(torch.cat(finals)[spellings[1]], lengths)], -1)
        return self.out(self.drop(self.context(self.drop(x), lengths))), mask_of(lengths, words.size(1))

    def forward(self, batch):
        scores, mask = self.emissions(*batch[:3])
        return -self.crf(scores, batch[3], mask, reduction="token_mean")

    def score(self, batch):
        scores, mask = self.emissions(*batch[:3])
        return int(((pad(self.crf.decode(scores, mask))[0] == batch[3]) & mask).sum()), int(mask.sum())


class Documents(Rows):
    """Movie reviews: words (100), BiGRU 2x64 and attention per sentence, then again per document."""

    rows_per_step = 16  # about 11,900 tokens

    def __init__(self, tuned, data):
        super().__init__()
        self.tuned = tuned
        train, valid = (pq.read_table(data / f"movie_reviews/{s}.parquet").to_pylist() for s in ("train", "valid"))
        words = index((w for d in train for s in d["tokens"] for w in s), 5)
        self.train_rows, self.valid_rows = (
            [([[words.get(w, 0) for w in s] for s in d["tokens"]], int(d["label"] == "pos")) for d in split]
            for split in (train, valid)
        )
        self.tokens = sum(map(self.size, self.train_rows))
        self.words, self.out = nn.Embedding(len(words) + 1, 100), nn.Linear(128, 2)
        self.rnns = nn.ModuleList(BiRNN(nn.GRU, inputs, 64, tuned) for inputs in (100, 128))
        self.attention = nn.ModuleList(
            nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 1, bias=False)) for _ in range(2)
        )

    @staticmethod
    def size(row):
        return sum(map(len, row[0]))

    def collate(self, rows):
        sentences = length_groups([s for d, _ in rows for s in d], 4 if self.tuned else 1)
        return sentences, torch.tensor([len(d) for d, _ in rows]), torch.tensor([y for _, y in rows]).to(DEVICE)

    def encode(self, level, x, lengths):
        y = self.rnns[level](x, lengths)
        scores = self.attention[level](y).masked_fill(~mask_of(lengths, x.size(1))[..., None], -math.inf)
        return (scores.softmax(1) * y).sum(1)

    def logits(self, sentences, lengths):
        flat = torch.cat([self.encode(0, self.words(x), n) for x, n in sentences[0]])[sentences[1]]
        return self.out(self.encode(1, regroup(flat, lengths), lengths))

    def forward(self, batch):
        return F.cross_entropy(self.logits(*batch[:2]), batch[2])

    def score(self, batch):
        return int((self.logits(*batch[:2]).argmax(1) == batch[2]).sum()), len(batch[2])


class LanguageModel(nn.Module):
    """Penn Treebank, the small model of Zaremba et al. (2014). Nothing is padded: one recipe."""

    def __init__(self, tuned, data):
        super().__init__()
        train, valid = (
            (data / f"ptb/ptb.{s}.txt").read_text().replace("\n", " <eos> ").split() for s in ("train", "valid")
        )
        ids = index(train)
        self.streams, self.valid_streams = (
            torch.tensor([ids[w] - 1 for w in s[: len(s) // 20 * 20]], device=DEVICE).view(20, -1).t()
            for s in (train, valid)
        )
        self.tokens, self.state = self.streams[1:].numel(), None
        self.words, self.rnn, self.out = nn.Embedding(len(ids), 200), nn.LSTM(200, 200, 2), nn.Linear(200, len(ids))
        for p in self.parameters():
            nn.init.uniform_(p, -0.1, 0.1)

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), 1.0)

    def windows(self, streams):
        self.state = None
        return [streams[t : t + 21].contiguous() for t in range(0, len(streams) - 1, 20)]

    def batches(self, epoch, rank, world):
        return self.windows(self.streams[:, rank::world])

    def forward(self, window):
        """Summed over time, averaged over streams."""
        y, state = self.rnn(self.words(window[:-1]), self.state)
        self.state = tuple(s.detach() for s in state)
        return F.cross_entropy(self.out(y).flatten(0, 1), window[1:].flatten(), reduction="sum") / window.size(1)

    def validate(self):
        loss = sum(float(self(w)) for w in self.windows(self.valid_streams))
        return {"perplexity": math.exp(loss / (len(self.valid_streams) - 1))}


WORKLOADS = {"tagger": Tagger, "documents": Documents, "lm": LanguageModel}


def train(config, after_epoch=lambda model: None):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    tuned = config["recipe"] == "tuned"
    wrapped = model = WORKLOADS[config["workload"]](tuned, Path(config["data"])).to(DEVICE)
    rank, world = 0, max(config["workers"], 1)
    if world > 1:
        rank = torch.distributed.get_rank()
        wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=tuned)
    optimizer, seconds = model.optimizer(), []
    optimizer.param_groups[0]["lr"] = config.get("learning_rate", optimizer.defaults["lr"])
    for epoch in range(config["epochs"]):
        batches = model.batches(epoch, rank, world)
        if world > 1:
            torch.distributed.barrier()
        start = time.perf_counter()
        for batch in batches:
            optimizer.zero_grad()
            wrapped(batch).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 5.0, foreach=tuned or None)
            optimizer.step()
        next(model.parameters()).view(-1)[0].item()  # a card has only queued the steps so far
        seconds.append(time.perf_counter() - start)
        after_epoch(model)
    with torch.no_grad():
        return {"tokens_per_second": round(model.tokens / min(seconds)), **model.eval().validate()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("recipe", choices=["standard", "tuned"])
    parser.add_argument("--data", required=True, type=os.path.abspath)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=1)
    config = vars(parser.parse_args())
    if not config["workers"]:
        result = train(config)
    else:
        os.environ["RAY_CHDIR_TO_TRIAL_DIR"] = "0"
        from ray.train import RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer

        from distseq.cluster.session import connected

        with connected(embedded_cpus=config["workers"]), tempfile.TemporaryDirectory() as storage:
            scaling = ScalingConfig(num_workers=config["workers"], use_gpu=DEVICE == "cuda")
            run = RunConfig(storage_path=storage)
            trainer = TorchTrainer(
                lambda config: train(config), train_loop_config=config, scaling_config=scaling, run_config=run
            )
            result = trainer.fit().return_value
    print(json.dumps(result))


if __name__ == "__main__":
    main()
