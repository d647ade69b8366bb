"""Resolve --without into the state of each sensor in an explanation."""

from collections.abc import Collection, Sequence

from tidetune.core.errors import InputError


def get_sensor_states(
    supported: Sequence[str], present: Collection[str], without: Collection[str]
) -> dict[str, str]:
    """Map each `supported` sensor to "on", "off", or "absent" if it is not in `present`."""
    canonical_names = {name.lower(): name for name in supported}
    disabled = {canonical_names.get(name.lower(), name) for name in without}
    if unknown := sorted(disabled - set(supported)):
        raise InputError(
            f"--without {unknown[0]} names no sensor of this model. "
            f"Give one of {', '.join(supported)}, and repeat the option for more."
        )
    if not (usable := [name for name in supported if name in present]):
        raise InputError(
            f"This row has none of the sensors that the model reads: {', '.join(supported)}. "
            "Choose another row."
        )
    if set(usable) <= disabled:
        raise InputError(
            f"--without disables every sensor that this row has: {', '.join(usable)}. "
            "Leave at least one enabled."
        )
    return {
        name: "absent" if name not in usable else "off" if name in disabled else "on"
        for name in supported
    }
