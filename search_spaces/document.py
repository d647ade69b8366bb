"""Parse a search file's YAML into plain values, with the source line of each key."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError, events, nodes

from tidetune.search_spaces.errors import (
    ConfigValidationError,
    KeyPath,
    SearchFileError,
    format_suggestion,
)

MAX_BYTES = 64 * 1024
MAX_DEPTH = 12
MAX_VALUES = 20_000
PRESET_DIRECTORY = Path(__file__).parent / "presets"

_TYPED_SCALARS = {f"tag:yaml.org,2002:{kind}" for kind in ("int", "float", "bool", "null")}
_TEXT_SCALARS = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "timestamp", "value")}


def list_presets() -> list[str]:
    return sorted(path.stem for path in PRESET_DIRECTORY.glob("*.yaml"))


class Document:
    def __init__(self, label: str, content: dict[str, Any], path: Path | None = None) -> None:
        self.label, self.content, self.path = label, content, path
        self._locations: dict[KeyPath, str] = {(): label}

    @classmethod
    def open(cls, source: str | Path) -> Document:
        """Read the file `source`, or the preset of that name if the file does not exist."""
        path = Path(source).expanduser()
        if not path.is_file() and str(source) in list_presets():
            path = PRESET_DIRECTORY / f"{source}.yaml"
        try:
            with path.open("rb") as file:
                text = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise SearchFileError(
                f"Cannot read {source}: {error.strerror}. Give a search file or a preset. "
                + format_suggestion(source, list_presets())
            ) from None
        document = cls(str(source), {}, path.absolute())
        document._locations[()] = f"{source}:1"
        try:
            content = _YamlReader(document.label, document._locations).read(text, ())
        except ConfigValidationError as validation_error:
            raise document.build_error([validation_error]) from None
        if not isinstance(content, dict):
            raise SearchFileError(
                f"{source}:1: a search file has keys such as `model:` and `space:`. "
                "`tidetune init maft` writes an example."
            )
        document.content = content
        return document

    def set_value(self, path: KeyPath, value: Any, origin: str) -> None:
        """Set the value at `path`. Its validation errors are reported with `origin` as location."""
        parent: Any = self.content
        for key in path[:-1]:
            if not isinstance(parent.get(key), dict):
                parent[key] = {}
            parent = parent[key]
        parent[path[-1]] = value
        self._locations = {
            key_path: location
            for key_path, location in self._locations.items()
            if key_path[: len(path)] != path
        }
        self._locations[path] = origin
        for length in range(1, len(path)):
            self._locations.setdefault(path[:length], origin)

    def normalize_keys(self, path: KeyPath, valid_keys: Iterable[str]) -> None:
        """Rename the keys of the mapping at `path` that match `valid_keys` except for case."""
        mapping: Any = self.content
        for step in path:
            mapping = mapping.get(step) if isinstance(mapping, dict) else None
        valid_keys = list(valid_keys)
        for key in list(mapping) if isinstance(mapping, dict) else ():
            matches = [name for name in valid_keys if name.lower() == str(key).lower()]
            if len(matches) == 1 and matches[0] not in mapping:
                renamed = {matches[0] if name == key else name: mapping[name] for name in mapping}
                mapping.clear()
                mapping.update(renamed)
                for key_path, location in list(self._locations.items()):
                    if key_path[: len(path) + 1] == (*path, key):
                        self._locations[(*path, matches[0], *key_path[len(path) + 1 :])] = location

    def apply_override(self, assignment: str) -> None:
        """Apply one `key.path=value`, whose value is YAML."""
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise SearchFileError(f"--set {assignment}: write key.path=value, as in seed=1.")
        path, origin = tuple(key.strip().split(".")), f"--set {key}"
        try:
            self.set_value(path, _YamlReader(origin, {}).read(text.encode(), path), origin)
        except ConfigValidationError as error:
            raise SearchFileError(f"{origin}: {error}") from None

    def build_error(self, errors: Iterable[ConfigValidationError]) -> SearchFileError:
        lines = []
        for error in errors:
            prefixes = (error.path[:length] for length in range(len(error.path), -1, -1))
            location = next(
                self._locations[prefix] for prefix in prefixes if prefix in self._locations
            )
            key = "".join(f"[{k}]" if isinstance(k, int) else f".{k}" for k in error.path)
            lines.append(": ".join(filter(None, [location, key.lstrip("."), str(error)])))
        return SearchFileError("\n".join(dict.fromkeys(lines)))


class ErrorCollector:
    """Collects validation errors, so that one run reports all of them."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._errors: list[ConfigValidationError] = []

    @contextmanager
    def collect_error(self) -> Iterator[None]:
        try:
            yield
        except ConfigValidationError as error:
            self._errors.append(error)

    def raise_errors(self) -> None:
        if self._errors:
            raise self._document.build_error(self._errors)


class _YamlReader:
    """Converts YAML nodes to values without constructing tags, and limits alias expansion."""

    def __init__(self, label: str, locations: dict[KeyPath, str]) -> None:
        self._label, self._locations = label, locations
        self._yaml = YAML(typ="safe", pure=True)
        self._value_counter = count(1)

    def read(self, text: bytes, path: KeyPath) -> Any:
        if len(text) > MAX_BYTES:
            raise ConfigValidationError(
                (), f"a search file may be at most {MAX_BYTES // 1024} KiB."
            )
        try:
            self._check_depth(YAML(typ="safe", pure=True).parse(text))
            root = self._yaml.compose(text)
        except YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            problem = getattr(error, "problem", None) or "it is not UTF-8 text"
            hint = "Check the indentation (spaces, not tabs), brackets and quotes."
            if "\xa0".encode() in text:
                hint = "The file contains no-break spaces. Replace them with plain ones."
            raise SearchFileError(
                f"{self._label}:{mark.line + 1 if mark else 1}: not valid YAML: {problem}. "
                + (hint if mark else "Save it as UTF-8.")
            ) from None
        return self._convert_node(root, path) if root else None

    def _check_depth(self, event_stream: Iterator[events.Event]) -> None:
        depth = 0
        for event in event_stream:
            depth += isinstance(event, events.CollectionStartEvent)
            depth -= isinstance(event, events.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise SearchFileError(
                    f"{self._label}:{event.start_mark.line + 1}: "
                    f"a search file may nest at most {MAX_DEPTH} levels deep."
                )

    def _convert_node(self, node: nodes.Node, path: KeyPath) -> Any:
        if next(self._value_counter) > MAX_VALUES or len(path) > MAX_DEPTH:
            raise ConfigValidationError(
                path[:1],
                f"with its aliases expanded, a search file may hold at most {MAX_VALUES:,} values, "
                f"{MAX_DEPTH} levels deep.",
            )
        if isinstance(node, nodes.SequenceNode):
            return [
                self._convert_with_location(item, item, (*path, index))
                for index, item in enumerate(node.value)
            ]
        if isinstance(node, nodes.MappingNode):
            return self._convert_mapping(node, path)
        if node.tag in _TEXT_SCALARS:
            return node.value
        try:
            if node.tag in _TYPED_SCALARS:
                return self._yaml.constructor.construct_object(node)
        except ValueError, KeyError, IndexError:
            pass
        raise ConfigValidationError(
            path, "write a plain number, text, true or false here, with no tag."
        )

    def _convert_mapping(self, node: nodes.MappingNode, path: KeyPath) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, nodes.ScalarNode):
                raise ConfigValidationError(path, "a key must be a plain name.")
            key = key_node.value
            first_location = self._locations.get((*path, key))
            value = self._convert_with_location(key_node, value_node, (*path, key))
            if key in mapping:
                raise ConfigValidationError(
                    (*path, key), f"repeats the key at {first_location}. Keep one of them."
                )
            mapping[key] = value
        return mapping

    def _convert_with_location(
        self, location_node: nodes.Node, node: nodes.Node, path: KeyPath
    ) -> Any:
        self._locations[path] = f"{self._label}:{location_node.start_mark.line + 1}"
        return self._convert_node(node, path)
