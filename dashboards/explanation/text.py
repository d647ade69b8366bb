"""Formats an explanation as text, for the HTML page and the terminal."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

JsonObject = Mapping[str, Any]

_SENSOR_TITLES = {"ais": "AIS", "sar": "SAR", "lidar": "LiDAR", "water": "Water level"}
_MIN_CONFIDENCE_DROP = 0.05


def format_percent(fraction: float) -> str:
    """Format `fraction` as a percentage, never rounding a value below 1 up to 100%."""
    return ">99.9%" if 0.9995 <= fraction < 1 else f"{fraction:.1%}"


def format_prediction(result: JsonObject) -> str:
    return f"{result['prediction']} ({format_percent(result['confidence'])})"


def format_intervals(intervals: Sequence[Sequence[int]] | None) -> str:
    if intervals is None:
        return "unknown"
    return ", ".join(f"{start} to {end} s" for start, end in intervals) or "never"


def get_sensor_title(name: str) -> str:
    return _SENSOR_TITLES.get(name, name[:1].upper() + name[1:])


def format_metadata(result: JsonObject) -> list[str]:
    sample = {name: value for name, value in result["sample"].items() if value is not None}
    for duplicate, original in (("given_group", "group"), ("group", "vessel")):
        if duplicate in sample and sample[duplicate] == sample.get(original):
            del sample[duplicate]
    items = [f"{name.replace('_', ' ')} {value}" for name, value in sample.items()]
    if "start" in result:
        items.append(f"from {datetime.fromisoformat(result['start']):%Y-%m-%d %H:%M:%S} UTC")
    return items


def format_subject(result: JsonObject) -> str:
    """Return the vessel and the time of an MF-GCN segment."""
    start = datetime.fromisoformat(result["start"])
    end = start + timedelta(seconds=result["duration"])
    return f"Vessel {result['sample']['vessel']}, {start:%Y-%m-%d %H:%M:%S} to {end:%H:%M:%S} UTC"


def format_headline(result: JsonObject) -> str:
    if result["model"] == "maft":
        return f"{result['prediction']}, with {format_percent(result['confidence'])} confidence"
    alarm_tasks = [task for task, warning in result["warnings"].items() if warning["alarms"]]
    return f"Alarm for {_join_names(alarm_tasks)}" if alarm_tasks else "No alarm"


def is_correct(result: JsonObject) -> bool | None:
    """Return whether the prediction matches the label, or None without a usable label."""
    if result["model"] == "maft":
        label = result["sample"].get("label")
        return label == result["prediction"] if label in result["probabilities"] else None
    warnings = result["warnings"].values()
    if any(warning["abnormal"] is None for warning in warnings):
        return None
    return not any(_find_misses(warning) or _find_false_alarms(warning) for warning in warnings)


def build_remarks(result: JsonObject) -> list[str]:
    sentences = (
        _build_maft_remarks(result) if result["model"] == "maft" else _build_mfgcn_remarks(result)
    )
    if disabled := [name for name, state in result["sensors"].items() if state == "off"]:
        sentences.append(f"Disabled sensors: {_join_names(disabled)}.")
    if result.get("with_all"):
        sentences.append(f"Prediction with all sensors: {format_prediction(result['with_all'])}.")
    return sentences


def _build_maft_remarks(result: JsonObject) -> list[str]:
    label, sentences = result["sample"].get("label"), []
    if label == result["prediction"]:
        sentences.append("The prediction matches the label.")
    elif label in result["probabilities"]:
        probability = format_percent(result["probabilities"][label])
        sentences.append(f"Misclassified: the label is {label}, with probability {probability}.")
    elif label is not None:
        sentences.append(f"The label, {label}, is not one of the model's classes.")
    if removals := result["without"]:
        key_sensor = min(removals, key=lambda name: removals[name]["change"])
        if removals[key_sensor]["change"] > -_MIN_CONFIDENCE_DROP:
            effect = f"lowers the confidence by {100 * _MIN_CONFIDENCE_DROP:g} points"
            sentences.append(f"No single sensor's removal {effect}.")
        else:
            remaining = format_percent(removals[key_sensor]["probability"])
            sentences.append(f"Removing {key_sensor} lowers the confidence most, to {remaining}.")
            shares = result["importance"]
            if shares and (top_sensor := max(shares, key=shares.get)) != key_sensor:
                share = format_percent(shares[top_sensor])
                sentences.append(f"Yet {top_sensor} has the largest share of attention, {share}.")
    return sentences


def _build_mfgcn_remarks(result: JsonObject) -> list[str]:
    if is_correct(result) is None:
        return ["The segment has no labels."]
    sentences = []
    for task, warning in result["warnings"].items():
        missed, false_alarms = _find_misses(warning), _find_false_alarms(warning)
        if detected := [interval for interval in warning["abnormal"] if interval not in missed]:
            sentences.append(f"Detected {task} (warning due {format_intervals(detected)}).")
        if missed:
            sentences.append(f"Missed {task} (warning due {format_intervals(missed)}).")
        if false_alarms:
            sentences.append(f"False alarm for {task} ({format_intervals(false_alarms)}).")
    return sentences or ["No warning was due."]


def _find_misses(warning: JsonObject) -> list[list[int]]:
    return _find_disjoint(warning["abnormal"], warning["alarms"])


def _find_false_alarms(warning: JsonObject) -> list[list[int]]:
    return _find_disjoint(warning["alarms"], warning["abnormal"])


def _find_disjoint(intervals: list[list[int]], others: list[list[int]]) -> list[list[int]]:
    return [[a, b] for a, b in intervals if not any(a < end and start < b for start, end in others)]


def _join_names(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
