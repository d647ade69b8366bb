"""Read a file or pipe as blocks of complete lines, yielding each block on arrival."""

import codecs
import os
import select
import stat
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from tidetune.core.errors import InputError
from tidetune.maritime.io.diagnostics import Diagnostics
from tidetune.maritime.io.files import GZIP_MAGIC, MAX_LINE_LENGTH, ZIP_MAGIC, wrap_read_errors

STANDARD_INPUT = "-"
_CHUNK_SIZE = 256 << 10
_READ_TIMEOUT = 1.0
_GZIP_WBITS = 16 + zlib.MAX_WBITS


@dataclass(frozen=True)
class Stream:
    name: str
    chunks: Iterable[bytes]
    """Split at arbitrary offsets. An empty chunk signals a read timeout."""
    is_live: bool

    def iter_text_blocks(self, diagnostics: Diagnostics) -> Iterator[str]:
        """Yield, per chunk, the lines that it completes (possibly an empty string)."""
        with wrap_read_errors(self.name):
            yield from _iter_complete_lines(self._iter_decompressed(), diagnostics)

    def _iter_decompressed(self) -> Iterator[bytes]:
        chunks, prefix = iter(self.chunks), b""
        for chunk in chunks:
            if len(prefix := prefix + chunk) >= len(ZIP_MAGIC[0]):
                break
        if prefix.startswith(ZIP_MAGIC):
            raise InputError(
                f"{self.name} is a zip archive, which cannot be streamed. "
                "Pipe its log in with `unzip -p`, and give - as the file."
            )
        all_chunks = chain([prefix], chunks)
        return _decompress_gzip(all_chunks) if prefix.startswith(GZIP_MAGIC) else all_chunks


def open_stream(source: str | Path | Iterable[bytes]) -> Stream:
    """Open `source`: a path, `-` for standard input, or an iterable of byte chunks."""
    if not isinstance(source, str | Path):
        return Stream("the stream", source, is_live=True)
    file: str | Path | int = 0 if source == STANDARD_INPUT else source
    name = "standard input" if source == STANDARD_INPUT else str(source)
    with wrap_read_errors(name):
        mode = os.stat(file).st_mode
    if stat.S_ISDIR(mode):
        raise InputError(f"{name} is a directory. Give one log, or pipe several and give -.")
    return Stream(name, _read_chunks(file), is_live=not stat.S_ISREG(mode))


def _read_chunks(file: str | Path | int) -> Iterator[bytes]:
    # An unbuffered read returns the available bytes instead of blocking for a full chunk.
    with open(file, "rb", buffering=0, closefd=not isinstance(file, int)) as raw:
        while True:
            if not select.select([raw], [], [], _READ_TIMEOUT)[0]:
                yield b""
            elif chunk := raw.read(_CHUNK_SIZE):
                yield chunk
            else:
                return


def _decompress_gzip(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Decompress `chunks` incrementally; `gzip.GzipFile` would block on an empty chunk."""
    decompressor = zlib.decompressobj(_GZIP_WBITS)
    for compressed in chunks:
        while True:
            if decompressor.eof and compressed:  # concatenated gzip members
                decompressor = zlib.decompressobj(_GZIP_WBITS)
            yield (decompressed := decompressor.decompress(compressed, _CHUNK_SIZE))
            compressed = (
                decompressor.unused_data if decompressor.eof else decompressor.unconsumed_tail
            )
            if not compressed and (decompressor.eof or len(decompressed) < _CHUNK_SIZE):
                break
    if not decompressor.eof:
        raise EOFError("unexpected end of compressed data")


def _iter_complete_lines(chunks: Iterable[bytes], diagnostics: Diagnostics) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder("utf-8-sig")(errors="replace")
    partial_line = ""
    for chunk in chain(chunks, [b"\n"]):
        *lines, partial_line = (
            (partial_line + decoder.decode(chunk)).replace("\r", "\n").split("\n")
        )
        partial_line = partial_line[: MAX_LINE_LENGTH + 1]  # enough to detect an overlong line
        valid_lines = [line for line in lines if len(line) <= MAX_LINE_LENGTH]
        diagnostics.count_dropped(
            f"lines of over {MAX_LINE_LENGTH:,} characters", len(lines) - len(valid_lines)
        )
        yield "\n".join(valid_lines)
