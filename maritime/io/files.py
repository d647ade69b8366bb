"""Open plain, gzip and zip log files and directories, with size limits."""

import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from tidetune.core.errors import InputError

MAX_COMPRESSION_RATIO = 200  # real logs have compression ratios of 4 to 20
MAX_MEMBERS = 10_000
MAX_LINE_LENGTH = 65_536
BLOCK_SIZE = 4 << 20
GZIP_MAGIC, ZIP_MAGIC = b"\x1f\x8b", (b"PK\x03\x04", b"PK\x05\x06")
_RATIO_EXEMPT_BYTES = 16 << 20  # the ratio limit applies only above this size
_NON_DATA_FILES = re.compile(
    r"(^|/)(\.|__MACOSX/|readme|licen[cs]e)|\.(md|pdf|xml|html?)$", re.IGNORECASE
)


class StoredFile:
    """A file on disk. All bytes decompressed from it count toward one compression ratio limit."""

    def __init__(self, path: Path, stream: IO[bytes]) -> None:
        self._path, self.get_position = path, stream.tell
        self._decompressed_bytes = 0

    def record_decompressed_bytes(self, size: int) -> None:
        self._decompressed_bytes += size
        _check_compression_ratio(self._path, self._decompressed_bytes, self.get_position())


@dataclass
class Source:
    """The decompressed byte stream of one log."""

    name: str
    stream: IO[bytes]
    stored_file: StoredFile

    def starts_with(self, *signatures: bytes) -> bool:
        prefix = self.stream.read(4)
        self.stream.seek(0)
        return prefix.startswith(signatures)

    def open_seekable(self) -> IO[bytes]:
        """Return a seekable stream. Compressed data is buffered, as seeks would decompress it."""
        if isinstance(self.stream, io.BufferedReader):
            return self.stream
        buffer = io.BytesIO()
        while block := self.stream.read(BLOCK_SIZE):
            self.stored_file.record_decompressed_bytes(buffer.write(block))
        return buffer

    def iter_text_blocks(self) -> Iterator[str]:
        """Yield blocks of complete lines, each of about `BLOCK_SIZE` characters."""
        # Replace invalid bytes, so that a non-UTF-8 vessel name does not drop the row's position.
        with io.TextIOWrapper(self.stream, encoding="utf-8-sig", errors="replace") as text:
            while block := text.read(BLOCK_SIZE):
                rest_of_line = text.readline(MAX_LINE_LENGTH)
                if len(rest_of_line) == MAX_LINE_LENGTH:
                    raise InputError(
                        f"{self.name} has a line longer than the limit of {MAX_LINE_LENGTH:,} "
                        "characters. Give a log with one record on each line."
                    )
                self.stored_file.record_decompressed_bytes(len(block))
                yield block + rest_of_line


def list_files(paths: Iterable[str | Path]) -> list[Path]:
    files = []
    for path in map(Path, paths):
        with wrap_read_errors(str(path)):
            if path.is_dir():
                entries = [
                    p for p in path.iterdir() if p.is_file() and not _NON_DATA_FILES.search(p.name)
                ]
                if not entries:
                    raise InputError(f"The directory {path} contains no logs. Give file paths.")
                files += sorted(entries)
            elif path.is_file():
                files.append(path)
            else:
                cause = "is not a regular file" if path.exists() else "does not exist"
                raise InputError(f"{path} {cause}. Give the path of a saved file.")
    if not files:
        raise InputError("No file was given. Name at least one.")
    return files


def find_files(directory: Path, suffixes: Collection[str]) -> list[Path]:
    """List files recursively, sorted, excluding hidden ones such as macOS `._` files."""
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory. Check the path.")
    return sorted(
        path
        for path in directory.rglob("*")
        if path.suffix.lower() in suffixes
        and not path.is_dir()
        and not any(part.startswith(".") for part in path.relative_to(directory).parts)
    )


def open_sources(path: Path) -> Iterator[Source]:
    """Yield `path` itself as a source, or each log member if it is a zip archive."""
    with wrap_read_errors(str(path)), path.open("rb") as stream:
        source = Source(str(path), stream, StoredFile(path, stream))
        if not source.starts_with(*ZIP_MAGIC):
            yield _wrap_gzip(source)
            return
        with zipfile.ZipFile(stream) as archive:
            for member in _list_log_members(archive, path):
                with archive.open(member) as member_stream:
                    yield _wrap_gzip(
                        Source(f"{member.filename} in {path}", member_stream, source.stored_file)
                    )


@contextmanager
def wrap_read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile) as error:
        raise InputError(
            f"{name} is corrupt or truncated ({error}). Copy or download it again."
        ) from error
    except NotImplementedError as error:
        raise InputError(f"Cannot decompress {name}: {error}. Extract it first.") from error
    except OSError as error:
        raise InputError(
            f"Cannot read {name}: {error.strerror or error}. Check the file and its permissions."
        ) from error


def _wrap_gzip(source: Source) -> Source:
    if source.starts_with(GZIP_MAGIC):
        source.stream = cast(IO[bytes], gzip.GzipFile(fileobj=source.stream))
    return source


def _list_log_members(archive: zipfile.ZipFile, path: Path) -> list[zipfile.ZipInfo]:
    members = archive.infolist()
    if len(members) > MAX_MEMBERS:
        raise InputError(
            f"{path} has {len(members):,} files, over the limit of {MAX_MEMBERS:,}. Split it."
        )
    if "xl/workbook.xml" in archive.namelist():
        raise InputError(f"{path} is an Excel workbook. Save its sheet as CSV.")
    if any(member.flag_bits & 1 for member in members):
        raise InputError(f"{path} is password-protected. Extract it first.")
    _check_compression_ratio(path, sum(member.file_size for member in members), path.stat().st_size)
    logs = [m for m in members if not m.is_dir() and not _NON_DATA_FILES.search(m.filename)]
    if not logs:
        raise InputError(f"{path} contains no logs. Give an archive of CSV, Parquet or NMEA files.")
    return logs


def _check_compression_ratio(path: Path, decompressed_bytes: int, compressed_bytes: int) -> None:
    if decompressed_bytes > max(_RATIO_EXEMPT_BYTES, MAX_COMPRESSION_RATIO * compressed_bytes):
        raise InputError(
            f"{path} decompresses to more than {MAX_COMPRESSION_RATIO} times its size. "
            "If it is a valid log, decompress it first."
        )
