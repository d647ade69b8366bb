"""Locate a table's header row and map its columns to fields."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from unicodedata import normalize

from tidetune.core.errors import InputError
from tidetune.maritime.io.files import MAX_LINE_LENGTH

MAX_PREAMBLE_LINES = 100
_DELIMITERS = ",;\t|"


@dataclass(frozen=True)
class ColumnSchema:
    """Column aliases for one table type, keyed by field name.

    Aliases are in priority order: lowercase, without punctuation or unit suffix.
    """

    aliases: Mapping[str, str]
    required: Sequence[str]
    units: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """Per field, the accepted unit suffixes and their factors to the canonical unit."""
    keywords: Mapping[str, Collection[str]] = field(default_factory=dict)
    """If no alias matches, use the only column with a keyword and none of `excluded_keywords`."""
    excluded_keywords: Collection[str] = ()
    fallback_aliases: Mapping[str, str] = field(default_factory=dict)

    def validate_overrides(self, overrides: Mapping[str, str]) -> None:
        for field_name, column_name in overrides.items():
            if field_name not in self.aliases or not column_name:
                raise InputError(
                    f"--column {field_name}={column_name} is invalid. Write OURS=THEIRS, where "
                    f"THEIRS is a column of the file and OURS is one of {', '.join(self.aliases)}."
                )

    def match_header(self, header: Sequence[str], overrides: Mapping[str, str]) -> ColumnMapping:
        """Map `header` to fields, skipping absent `overrides`, which may target another file."""
        keys = [normalize_column_name(name) for name in header]
        indices = {
            field: header.index(column)
            if column in header
            else keys.index(normalize_column_name(column))
            for field, column in overrides.items()
            if normalize_column_name(column) in keys
        }
        overridden = list(indices)
        for field_name in self.aliases:
            candidates = self._iter_candidates(field_name, header, keys)
            index = next((index for index in candidates if index not in indices.values()), None)
            if index is not None:
                indices.setdefault(field_name, index)
        if "time" not in indices and "date" in indices and "time" in self.required:
            indices["time"] = indices.pop("date")
        return ColumnMapping(self, header, indices, overridden)

    def _iter_candidates(self, field: str, header: Sequence[str], keys: list[str]) -> Iterator[int]:
        def match_aliases(aliases: str) -> Iterator[int]:
            suffixes = self.units.get(field, [""])
            spellings = (name + suffix for name in aliases.split() for suffix in suffixes)
            return (keys.index(spelling) for spelling in spellings if spelling in keys)

        yield from match_aliases(self.aliases[field])
        if field in self.keywords:
            keyword_matches = [
                index
                for index, words in enumerate(set(tokenize_column_name(cell)) for cell in header)
                if not words.isdisjoint(self.keywords[field])
                and words.isdisjoint(self.excluded_keywords)
            ]
            if len(keyword_matches) == 1:
                yield keyword_matches[0]
        yield from match_aliases(self.fallback_aliases.get(field, ""))


@dataclass(frozen=True)
class ColumnMapping:
    schema: ColumnSchema
    header: Sequence[str]
    indices: dict[str, int]
    overridden: Sequence[str]  # fields mapped by a user override

    def get_missing_fields(self) -> list[str]:
        return [field for field in self.schema.required if field not in self.indices]

    def get_column_name(self, field: str) -> str:
        return self.header[self.indices[field]].strip()

    def get_column_key(self, field: str) -> str:
        return normalize_column_name(self.get_column_name(field))

    def get_unit(self, field: str) -> str | None:
        """Return the unit suffix of the column mapped to `field`, or None."""
        words = tokenize_column_name(self.get_column_name(field))
        suffixes = ["".join(words[start:]) for start in range(1, len(words))]
        suffixes += [
            self.get_column_key(field).removeprefix(n) for n in self.schema.aliases[field].split()
        ]
        units = self.schema.units.get(field, {})
        return next((suffix for suffix in suffixes if suffix and suffix in units), None)

    def get_scale(self, field: str) -> float:
        """Return the factor from the column's unit to the canonical unit."""
        unit = self.get_unit(field)
        return self.schema.units[field][unit] if unit else 1.0

    def declares_utc(self, *columns: str) -> bool:
        keys = " ".join(self.get_column_key(field) for field in columns if field in self.indices)
        return bool(re.search(r"(utc|gmt)(?!\d)", keys))

    def validate_columns(self, name: str) -> None:
        if missing := self.get_missing_fields():
            raise InputError(
                f"{name} has no column that is recognized as {' or '.join(missing)}. Its header "
                f"is: {', '.join(self.header)[:300]}. Name the column with "
                f"--column {missing[0]}=NAME, or add a header row."
            )
        for field_name in self.indices:
            if sum(cell.strip() == self.get_column_name(field_name) for cell in self.header) > 1:
                raise InputError(
                    f"{name} has two columns named {self.get_column_name(field_name)}. "
                    f"Rename the one that does not contain {field_name}."
                )


class HeaderMatch(NamedTuple):
    preamble: list[str]
    delimiter: str
    mapping: ColumnMapping
    body: str


def find_header(
    name: str, text: str, schema: ColumnSchema, overrides: Mapping[str, str]
) -> HeaderMatch:
    """Find the first line with all required fields, or the best match if none is required."""
    if 8 * sum(character in "\0\ufffd" for character in text[:512]) > len(text[:512]):
        raise InputError(f"{name} is not UTF-8 text. Save it as CSV in UTF-8.")
    lines = text.split("\n", MAX_PREAMBLE_LINES)

    def parse_header(index: int, delimiters: Iterable[str]) -> HeaderMatch:
        line = lines[index]
        mappings = {
            candidate: schema.match_header(split_line(line, candidate), overrides)
            for candidate in delimiters
        }
        delimiter, mapping = max(mappings.items(), key=lambda entry: _score_mapping(entry[1]))
        return HeaderMatch(lines[:index], delimiter, mapping, "")

    def validate_header(match: HeaderMatch) -> HeaderMatch:
        match.mapping.validate_columns(name)
        return match._replace(body="\n".join(lines[len(match.preamble) + 1 :]))

    if not schema.required:
        indices = range(min(len(lines), MAX_PREAMBLE_LINES))
        matches = (
            parse_header(index, [candidate]) for index in indices for candidate in _DELIMITERS
        )
        return validate_header(max(matches, key=lambda match: _score_header(match.mapping)))
    candidates = []
    # Try spaces last: they also occur in column names and in preamble text.
    for delimiters in (_DELIMITERS, " "):
        for index, line in enumerate(lines[:MAX_PREAMBLE_LINES]):
            if delimiters == " " and any(candidate in line for candidate in _DELIMITERS):
                continue
            match = parse_header(index, delimiters)
            if not match.mapping.get_missing_fields() and len(match.mapping.header) > 1:
                return validate_header(match)
            candidates.append(match.mapping)
    max(candidates, key=_score_mapping).validate_columns(name)
    raise InputError(f"{name} has only one column. Separate its columns with commas.")


def _score_mapping(mapping: ColumnMapping) -> tuple[int, bool]:
    return len(mapping.indices), bool(mapping.header)


def _score_header(mapping: ColumnMapping) -> tuple[int, int]:
    """Count alphabetic cells as well as mapped fields, so that a numeric row scores lower."""
    return len(mapping.indices), sum(cell.strip()[:1].isalpha() for cell in mapping.header)


def split_line(line: str, delimiter: str) -> list[str]:
    return next(
        csv.reader([line[:MAX_LINE_LENGTH]], delimiter=delimiter, skipinitialspace=True), []
    )


def tokenize_column_name(cell: str) -> list[str]:
    return re.findall(
        r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", normalize("NFKC", cell)).casefold()
    )


def normalize_column_name(cell: str) -> str:
    return "".join(tokenize_column_name(cell))
