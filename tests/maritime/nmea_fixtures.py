"""Synthetic NMEA feeds for a curved river, and a model trained on such a feed."""

from functools import reduce
from operator import xor

import numpy as np
from pyais import encode_dict

from tests.maritime.mfgcn.helpers import MIDNIGHT, build_fixes
from tests.runners import invoke_cli, search_in_process
from tidetune.maritime.mfgcn.data.tracks import KNOT

_RADIUS, _HALF_LENGTH = 2500, 1500


def generate_river_feed(seconds, seed=0, start=MIDNIGHT, interval=300):
    """Return sorted (time, sentence) pairs, with a departure each way about every `interval` s."""
    rng, messages = np.random.default_rng(seed), []
    for index, departure in enumerate(np.repeat(np.arange(0, seconds, interval), 2)):
        mmsi, sign, speed = (200_000_000 + 100_000 * seed + index, (-1) ** index, rng.uniform(3, 5))
        times = np.arange(0, 2 * _HALF_LENGTH / speed, rng.integers(5, 13))
        angle = sign * (speed * times - _HALF_LENGTH) / _RADIUS
        position = (_RADIUS + sign * rng.uniform(5, 70)) * np.exp(1j * angle) - _RADIUS
        times += start + departure + rng.integers(interval)
        for time, point, bearing in zip(times, position, angle, strict=True):
            messages.append(
                (time, encode_position(mmsi, point, 1j * sign * speed * np.exp(1j * bearing)))
            )
        size = {"to_bow": int(rng.integers(20, 90)), "to_stern": 10, "to_port": 4}
        messages += [(times[3], part) for part in encode_dict({"type": 5, "mmsi": mmsi} | size)]
    return sorted(
        (pair for pair in messages if pair[0] < start + seconds), key=lambda pair: pair[0]
    )


def encode_position(mmsi, position=0j, velocity=3 + 0j, **overrides):
    track = build_fixes("", [0], position, velocity)
    fields = {"type": 1, "mmsi": mmsi, "lat": track["lat"][0], "lon": track["lon"][0]}
    motion = {"speed": abs(velocity) / KNOT, "course": track["cog"][0]}
    return encode_dict(fields | motion | overrides)[0]


def append_checksum(body):
    return f"{body}*{reduce(xor, body.encode()):02X}"


def encode_tag_blocks(messages):
    lines = (
        "\\" + append_checksum(f"c:{time:.0f}") + f"\\{sentence}\r\n" for time, sentence in messages
    )
    return "".join(lines).encode()


def train_and_export(dataset, directory, **params):
    """Train one epoch with the paper's defaults plus `params`; return the export directory."""
    space = {"dropout": [0.1, 0.2], "lr": 0.01} | params
    search = {"name": "river", "model": "mfgcn", "data": dataset.uri, "space": space}
    search |= {"baseline": params, "budget": {"trials": 1, "epochs": 1}, "confirm": False}
    search_in_process(search, dataset, directory / "store")
    result = invoke_cli(
        "export", "river", "--out", directory / "model", "--store", directory / "store"
    )
    assert result.code == 0, result.err
    return directory / "model"
