"""Recognize split names in file paths and column values."""

import re
from collections.abc import Sequence

from tidetune.core.errors import InputError

SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "validate", "valid", "val", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+")
_ALIAS = "|".join(sorted(SPLIT_ALIASES, key=len, reverse=True))
_SPLIT_WORD = re.compile(rf"(?:data|dataset)?(?:{_ALIAS})+(?:(?:data|dataset|set|split)s?|df)?")


def find_path_splits(key: str) -> frozenset[str]:
    """Return the splits that whole words of the file path `key` name."""
    names = [names for name in key.rpartition(".")[0].split("/") if (names := _find_splits(name))]
    # `train_test/train.parquet` is train, but `train/test.parquet` is ambiguous.
    mentioned = frozenset[str]().union(*names)
    return mentioned.intersection(*names) or mentioned


def _find_splits(name: str) -> set[str]:
    # A Hive partition value is data, such as `ship=Val Marie`, so it must match as a whole.
    words = [name.partition("=")[2]] if "=" in name else _WORD.findall(name)
    return {
        SPLIT_ALIASES[alias]
        for word in filter(_SPLIT_WORD.fullmatch, map(str.lower, words))
        for alias in re.findall(_ALIAS, word)
    }


def resolve_file_splits(keys: Sequence[str], location: str) -> list[str] | None:
    """Return each file's split, or None if the paths in `keys` do not distinguish splits."""
    paths = [key.split("/") for key in keys]
    # A directory that contains every file, such as `training_data/`, distinguishes none of them.
    while all(path[1:] and path[0] == paths[0][0] for path in paths):
        paths = [path[1:] for path in paths]
    splits = [find_path_splits("/".join(path)) for path in paths]
    if len(set(splits)) == 1:
        return None
    example = next(key for key, names in zip(keys, splits, strict=True) if names)
    for key, names in zip(keys, splits, strict=True):
        if len(names) != 1:
            problem = (
                f"names more than one split: {' and '.join(sorted(names))}"
                if names
                else f"names no split, but {example} does"
            )
            raise InputError(
                f"In {location}, {key} {problem}. Put one of train, validation and test in the "
                "path of every file or of none, or add a `split` column."
            )
    return [min(names) for names in splits]


def parse_split_name(value: object, location: str) -> str:
    if (name := str(value).strip().lower()) not in SPLIT_ALIASES:
        raise InputError(f"{location} has the split {value!r}. Use train, validation or test.")
    return SPLIT_ALIASES[name]
