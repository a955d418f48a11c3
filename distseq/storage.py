"""Paths on a local disk or an object store, through pyarrow's file systems."""

from __future__ import annotations

import os
import posixpath
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from distseq.errors import InputError


@dataclass(frozen=True)
class Location:
    """A file or folder. Local ones are absolute, so they mean the same to a worker in another directory."""

    filesystem: fs.FileSystem
    path: str
    scheme: str = ""

    @staticmethod
    def of(where: str | os.PathLike[str] | Location) -> Location:
        if isinstance(where, Location):
            return where
        where = os.fspath(where)
        scheme, is_uri, _ = where.partition("://")
        if not is_uri:
            return Location(fs.LocalFileSystem(), Path(where).expanduser().absolute().as_posix())
        try:
            filesystem, path = fs.FileSystem.from_uri(where)
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"cannot open {scheme}:// path: {error}") from None
        return Location(filesystem, path.rstrip("/"), "" if scheme == "file" else f"{scheme}://")

    def __str__(self) -> str:
        """Without the credentials and options of the URI, so that it is safe in messages and run records."""
        return self.scheme + self.path

    def __truediv__(self, name: str) -> Location:
        return self.at(posixpath.join(self.path, name))

    def at(self, path: str) -> Location:
        """Another path on the same file system."""
        return Location(self.filesystem, path, self.scheme)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Location:
        return self.at(posixpath.dirname(self.path))

    @property
    def is_local(self) -> bool:
        return not self.scheme

    def info(self) -> fs.FileInfo:
        return self.filesystem.get_file_info(self.path)

    def exists(self) -> bool:
        return bool(self.info().type != fs.FileType.NotFound)

    def children(self) -> list[Location]:
        entries = self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True))
        return [self.at(path) for path in sorted(entry.path for entry in entries)]

    def make_folder(self) -> None:
        if self.is_local:  # object stores have no folders
            self.filesystem.create_dir(self.path)

    def delete(self) -> None:
        with suppress(FileNotFoundError):
            is_folder = self.info().type == fs.FileType.Directory
            (self.filesystem.delete_dir if is_folder else self.filesystem.delete_file)(self.path)

    def read(self) -> bytes:
        with self.filesystem.open_input_stream(self.path, compression=None) as stream:
            return bytes(stream.read())

    def write(self, content: bytes | pa.Buffer, *, durable: bool = True) -> None:
        """Readers see the old content or all of the new. If `durable`, that holds after a power cut too."""
        if not self.is_local:  # an upload appears whole or not at all
            with self.filesystem.open_output_stream(self.path, compression=None) as stream:
                stream.write(content)
            return
        with self.replacing() as draft, Path(draft.path).open("wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())

    @contextmanager
    def replacing(self) -> Iterator[Location]:
        """Yields a hidden file beside this one, which takes its place if the block ends well."""
        self.parent.make_folder()
        draft = self.parent / f".draft-{uuid.uuid4().hex[:12]}-{self.name}"
        try:
            yield draft
            self.filesystem.move(draft.path, self.path)
        finally:
            draft.delete()
