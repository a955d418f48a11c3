"""A run's checkpoints. One exists only once its checkpoint.json does, which is written last."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from distseq.data.loader import Position
from distseq.errors import InputError
from distseq.storage import Location
from distseq.training.tensor_files import Damaged, checksum, dump_tree, load_tree, read_record, write_record

MANIFEST = "checkpoint.json"


@dataclass
class Progress:
    """Where a run stands. It is the same on every rank, apart from the seconds."""

    step: int = 0
    position: Position = field(default_factory=Position)
    best_step: int | None = None
    best_score: float | None = None
    validations_since_best: int = 0
    skipped_in_a_row: int = 0
    epoch_tokens: int = 0
    epoch_seconds: float = 0.0


@dataclass(frozen=True)
class Checkpoint:
    """The bytes of a checkpoint, so that taking one is quick and writing it can overlap with training."""

    manifest: dict[str, Any]
    files: dict[str, bytes]

    @staticmethod
    def take(progress: Progress, **trees: Any) -> Checkpoint:
        dumps = {name: dump_tree(tree) for name, tree in trees.items()}
        outlines = {name: outline for name, (outline, _) in dumps.items()}
        return Checkpoint({"progress": asdict(progress), "trees": outlines}, {name: dumps[name][1] for name in dumps})

    @staticmethod
    def read(folder: Location) -> Checkpoint:
        manifest, files = read_record(folder / MANIFEST), {}
        for name, expected in manifest.pop("checksums").items():
            file = folder / f"{name}.safetensors"
            files[name] = file.read() if file.exists() else b""
            if checksum(files[name]) != expected:
                raise Damaged(f"{file} does not match its checksum")
        return Checkpoint(manifest, files)

    def write(self, folder: Location) -> None:
        for name, content in self.files.items():
            (folder / f"{name}.safetensors").write(content)
        checksums = {name: checksum(content) for name, content in self.files.items()}
        write_record(folder / MANIFEST, self.manifest | {"checksums": checksums})

    @property
    def progress(self) -> Progress:
        stored = self.manifest["progress"]
        return Progress(**stored | {"position": Position(*stored["position"])})

    def tree(self, name: str) -> Any:
        return load_tree(self.manifest["trees"][name], self.files[name])


class Checkpoints:
    def __init__(self, run: Location, warn: Callable[[str], None]) -> None:
        self.folder, self._warn = run / "checkpoints", warn

    def steps(self) -> list[int]:
        return [step for step in self._folders() if (self.path(step) / MANIFEST).exists()]

    def path(self, step: int) -> Location:
        return self.folder / f"step-{step:08}"

    def latest(self, *, before: float = float("inf")) -> Checkpoint | None:
        """The newest that is whole. If all are damaged it refuses, since starting afresh would overwrite them."""
        steps = [step for step in self.steps() if step < before]
        for step in reversed(steps):
            try:
                return Checkpoint.read(self.path(step))
            except Damaged as damage:
                if step == steps[0]:
                    raise Damaged(
                        f"{damage}, and no earlier checkpoint is whole; restore or delete {self.folder}"
                    ) from None
                self._warn(f"{damage}; going back to the checkpoint before it")
        return None

    def progress(self) -> Progress:
        last = self.latest()
        return last.progress if last else Progress()

    def choose(self, which: str | int) -> Checkpoint:
        """`which` is "best" (the last, if there was no validation), "last" or a step."""
        if which not in ("best", "last"):
            if not str(which).isdecimal() or int(which) not in self.steps():
                raise InputError(f"checkpoint must be best, last or one of the steps {self.steps()}, got {which!r}")
            return Checkpoint.read(self.path(int(which)))
        if (last := self.latest()) is None:
            raise InputError(f"{self.folder.parent} has no checkpoint yet")
        if which == "last" or (best := last.progress.best_step) is None or best == last.progress.step:
            return last
        try:
            return Checkpoint.read(self.path(best))
        except Damaged as damage:
            self._warn(f"{damage}; using the last checkpoint instead of the best")
            return last

    def add(self, checkpoint: Checkpoint, *, keep: int) -> None:
        folder = self.path(checkpoint.progress.step)
        try:
            checkpoint.write(folder)
        except OSError:
            folder.delete()
            raise
        recent = self.steps()[-keep:]
        # A fall back to any recent checkpoint must still find the best as of then.
        kept = {*recent, *map(self._best_as_of, recent)}
        self._remove([step for step in self._folders() if step not in kept])

    def remove_after(self, step: int) -> None:
        """Clears the damaged and half-written checkpoints that a resume has passed over."""
        self._remove([later for later in self._folders() if later > step])

    def _best_as_of(self, step: int) -> int | None:
        try:
            best: int | None = read_record(self.path(step) / MANIFEST)["progress"]["best_step"]
        except Damaged:
            return None
        return best

    def _remove(self, steps: list[int]) -> None:
        for step in steps:
            (self.path(step) / MANIFEST).delete()  # first, so that a kill leaves no checkpoint that looks damaged
            self.path(step).delete()

    def _folders(self) -> list[int]:
        matches = (re.fullmatch(r"step-(\d+)", child.name) for child in self.folder.children())
        return sorted(int(match[1]) for match in matches if match)
