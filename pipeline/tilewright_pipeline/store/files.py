"""A store's files, in a folder or on S3. A file appears whole or not at all."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import fs

from tilewright.errors import TilewrightError


class StoreError(TilewrightError):
    """A store that is absent, damaged, too new or cannot be written, or a name that it does not hold."""


class Files:
    """Paths are relative to the store. `folder` is None on S3."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        text = os.fspath(location)
        scheme, has_scheme, rest = text.partition("://")
        self.folder: Path | None = None
        if not has_scheme or scheme.lower() == "file":
            self.folder = Path(rest or text).expanduser().absolute()
            self.system, self.root, self.uri = fs.LocalFileSystem(), str(self.folder), str(self.folder)
        elif scheme.lower() == "s3" and rest.strip("/"):
            self.root = rest.strip("/")
            self.system, self.uri = _s3(self.root.partition("/")[0]), f"s3://{self.root}"
        else:
            raise StoreError(f"a store is a folder or s3://BUCKET/PREFIX, not {text!r}")

    @contextlib.contextmanager
    def _doing(self, verb: str, path: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if isinstance(error, FileNotFoundError) and verb in ("read", "delete"):
                raise
            cause = os.strerror(error.errno) if error.errno else error
            raise StoreError(f"cannot {verb} {self.uri}/{path}: {cause}") from error

    def names(self, folder: str) -> list[str]:
        """The published files directly in `folder`, sorted."""
        with self._doing("list", folder):
            if self.folder:
                path = self.folder / folder
                found = os.listdir(path) if path.is_dir() else []
            else:
                selector = fs.FileSelector(f"{self.root}/{folder}", allow_not_found=True)
                found = [info.base_name for info in self.system.get_file_info(selector)]
        return sorted(name for name in found if name[0] not in "._")

    def open(self, path: str) -> pa.NativeFile:
        with self._doing("read", path):
            return self.system.open_input_file(f"{self.root}/{path}")

    def read(self, path: str) -> bytes:
        with self.open(path) as file, self._doing("read", path):
            return bytes(file.read())

    def read_json(self, path: str) -> Any:
        """The data in a file, or None where there is no file."""
        try:
            return json.loads(self.read(path))
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise StoreError(f"{self.uri}/{path} is damaged: {error}") from error

    def write(self, path: str, data: bytes | pa.Buffer, durable: bool = True) -> None:
        with self._doing("write", path):
            if not self.folder:
                with self.system.open_output_stream(f"{self.root}/{path}", compression=None) as stream:
                    stream.write(data)
                return
            final = self.folder / path
            final.parent.mkdir(parents=True, exist_ok=True)
            partial = final.with_name(f".{uuid.uuid4().hex}.tmp")  # readers skip names with a leading dot
            try:
                with partial.open("wb") as file:
                    file.write(data)
                    if durable:
                        file.flush()
                        os.fsync(file.fileno())
                partial.replace(final)
            finally:
                partial.unlink(missing_ok=True)

    def write_json(self, path: str, data: object, durable: bool = True) -> None:
        self.write(path, json.dumps(data).encode() + b"\n", durable)

    @contextlib.contextmanager
    def lock(self, name: str, wait: bool = False) -> Iterator[bool]:
        """Whether this process alone holds `name`. Always so on S3 and where files cannot be locked."""
        with contextlib.ExitStack() as stack:
            held = True
            try:
                if self.folder:
                    (self.folder / ".locks").mkdir(parents=True, exist_ok=True)
                    file = stack.enter_context((self.folder / ".locks" / name).open("wb"))
                    fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except OSError as error:
                held = not isinstance(error, BlockingIOError)
            yield held

    def delete(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._doing("delete", path):
            self.system.delete_file(f"{self.root}/{path}")


def _s3(bucket: str) -> fs.FileSystem:
    """Configured by AWS's usual variables. With an endpoint given, nothing else is contacted."""
    env = os.environ.get
    endpoint = env("AWS_ENDPOINT_URL_S3") or env("AWS_ENDPOINT_URL")
    region = env("AWS_REGION") or env("AWS_DEFAULT_REGION")
    try:
        region = region or ("us-east-1" if endpoint else fs.resolve_s3_region(bucket))
        return fs.S3FileSystem(endpoint_override=endpoint, region=region, connect_timeout=10)
    except (OSError, ValueError) as error:
        raise StoreError(f"cannot reach s3://{bucket}: {error}") from error
