"""The four sensor names, which key dataset columns, batch arrays and model tokens."""

from tidetune.core.errors import InputError

IMAGE_CHANNELS = {"aerial": 3, "sar": 1, "acoustic": 1}
SENSORS = (*IMAGE_CHANNELS, "ais")


def parse_sensors(text: str) -> tuple[str, ...]:
    """Parse `text`, such as "all" or "aerial+ais", to sensor names in the order of `SENSORS`."""
    names = {name.strip() for name in text.lower().split("+")}
    if names == {"all"}:
        return SENSORS
    if not names <= set(SENSORS):
        raise InputError(
            f"The hyperparameter sensors cannot be {text!r}. "
            f"Give all, or any of {', '.join(SENSORS)} joined by +, as in aerial+ais."
        )
    return tuple(sensor for sensor in SENSORS if sensor in names)
