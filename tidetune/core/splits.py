"""The splits of a dataset, and the parts that store them."""

# Validation has two parts, so that trials are ranked and confirmed on disjoint groups.
SPLIT_PARTS = {"train": ("train",), "validation": ("rank", "confirm"), "test": ("test",)}
SPLIT_BY_PART = {part: split for split, parts in SPLIT_PARTS.items() for part in parts}


def describe_part(part: str) -> str:
    """Return the name of `part` for messages, such as "the validation split's rank half"."""
    split = SPLIT_BY_PART[part]
    return f"the {split} split" + ("" if part == split else f"'s {part} half")
