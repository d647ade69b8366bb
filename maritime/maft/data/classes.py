"""The classes of a generated dataset."""

SHIP_TYPES = ("cargo", "passenger", "tanker", "tug")
ANOMALIES = ("correlated", "dark_vessel", "spoofing", "kinematic")


def format_class_name(anomaly: str, ship_type: str) -> str:
    return f"{anomaly}/{ship_type}"


CLASSES = tuple(
    format_class_name(anomaly, ship_type) for anomaly in ANOMALIES for ship_type in SHIP_TYPES
)
