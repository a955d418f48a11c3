"""Finds a run's validation data again.

A run folder may come from anyone, and a report gets passed on. So a path that the folder names is shown only if its
content has the hash that the folder recorded, and it never leads to a bucket or host other than the run's own.
"""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from distseq.api.model import Model
from distseq.data.corpus import Corpus
from distseq.data.sources.files import find_files
from distseq.errors import InputError
from distseq.training.engine import Engine

MOST_BYTES = 1 << 30
_HOW = "Give the rows to score with --data PATH, or data= in Python."


def open_validation_data(model: Model, run: str, engine: Engine) -> Corpus:
    """`run` is the folder as the caller spelled it, with any credentials."""
    settings = model.settings
    if not (name := settings.get("data", {}).get("valid")):
        raise InputError(f"The run has no validation data. {_HOW}")
    reason = "was not found, or was not in files"
    for path in _places(name, run):
        size = 0
        with suppress(InputError, OSError):
            size = sum(file.location.info().size or 0 for file in find_files(path, None))
        if size > MOST_BYTES:
            reason = "is too large to check against the run's record of it"
        elif size:
            reason = "has changed since training"
            with suppress(InputError):  # whose message could quote the file
                corpus = model.open(path, {"encoding": settings["reading"]["options"]["encoding"]}, engine)
                if corpus.digest[:12] == settings["identity"]["data"]["valid"]:
                    return corpus
    if "://" in name and not _places(name, run):
        reason = "is outside the run's own bucket, so it is read only on request"
    raise InputError(f"The validation data, {name}, {reason}. {_HOW}")


def _places(name: str, run: str) -> list[str]:
    """A relative path is tried from here, and then from the folders above the run."""
    if "://" not in name:
        above = [] if "://" in run else Path(run).absolute().parents
        return [name] if Path(name).is_absolute() else [name, *(str(folder / name) for folder in above)]
    home, (scheme, _, rest) = urlsplit(run), name.partition("://")
    bucket, _, path = rest.partition("/")
    if (scheme, bucket) != (home.scheme, home.netloc.rpartition("@")[2]) or "?" in path or "#" in path:
        return []
    return [home._replace(path=f"/{path}").geturl()]
