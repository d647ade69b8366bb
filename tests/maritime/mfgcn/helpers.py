import numpy as np
import pyarrow as pa
import torch

from tidetune.core.task_loader import apply_task_defaults, get_default_params
from tidetune.maritime.ais import AisLog
from tidetune.maritime.mfgcn.data.tracks import KNOT
from tidetune.maritime.mfgcn.task import MfgcnTask

MIDNIGHT = 1_700_006_400
CENTER = (49.0, 1.5)
_METERS_PER_DEGREE = (111_210, 73_172)


def build_params(**overrides):
    return get_default_params(apply_task_defaults(MfgcnTask)) | overrides


def decode_table(task, table):
    groups = np.unique(table["group"].to_pylist(), return_inverse=True)[1]
    return task.decode(table) | {"group": groups}


def load_samples(dataset, split, training=False, **overrides):
    task = MfgcnTask(dataset.info)
    arrays = decode_table(task, pa.concat_tables(dataset.iter_tables(split)))
    return task.view(arrays, build_params(**overrides), training)


def build_model(task, samples, params):
    torch.manual_seed(0)
    model = task.build(params)
    task.initialise(model, params, task.summarise(samples))
    return model.eval()


def to_batch(samples):
    return {name: torch.from_numpy(values) for name, values in samples.items()}


def build_fixes(name, times, position, velocity):
    """Return constant-velocity fixes that start at `position` (east + i north) at `times[0]`."""
    times = np.asarray(times, float)
    track = position + velocity * (times - times[0])
    return {
        "vessel": np.full(len(times), name),
        "time": MIDNIGHT + times,
        "lat": CENTER[0] + track.imag / _METERS_PER_DEGREE[0],
        "lon": CENTER[1] + track.real / _METERS_PER_DEGREE[1],
        "sog": np.full(len(times), abs(velocity) / KNOT),
        "cog": np.full(len(times), (90 - np.degrees(np.angle(velocity))) % 360),
        "length": np.full(len(times), 80.0),
        "width": np.full(len(times), np.nan),
    }


def build_log(*tracks):
    table = pa.concat_tables(map(pa.table, tracks))
    return AisLog(table.sort_by([("vessel", "ascending"), ("time", "ascending")]), {})


def build_encounters(count, first=0, abeam=40):
    """Return `count` head-on encounters, one per ten minutes, and one moored ship."""
    tracks = [
        build_fixes(f"moored-{first}", np.arange(0, count * 600, 20) + first * 600, -150j, 0j)
    ]
    for index in range(first, first + count):
        times = index * 600 + np.arange(1, 600, 7)
        tracks.append(build_fixes(f"up-{index}", times, -1500 + 0j, 3 + 0j))
        tracks.append(build_fixes(f"down-{index}", times + 2, 1500 + abeam * 1j, -3 + 0j))
    return tracks
