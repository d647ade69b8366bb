import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import av
import laspy
import numpy as np
import pyarrow as pa
import pytest
from pyproj import CRS, Transformer

from tests.maritime.commands import run_data_command
from tests.maritime.mfgcn.helpers import build_encounters, build_log, build_params, load_samples
from tidetune.core.errors import InputError
from tidetune.core.splits import SPLIT_PARTS
from tidetune.maritime.mfgcn.data.nodes import build_node_kinds
from tidetune.maritime.mfgcn.data.segments import hash_vessel
from tidetune.maritime.mfgcn.importer.ais_import import import_ais, write_segments
from tidetune.maritime.mfgcn.importer.auxiliary_inputs import AuxiliaryOptions
from tidetune.maritime.mfgcn.simulator.hazards import LABEL_TIMES, TASKS, compute_horizon_labels
from tidetune.maritime.mfgcn.simulator.raw_files.renderer import IMAGE_SIZE, SCANNER_ELEVATION
from tidetune.maritime.mfgcn.simulator.raw_files.writer import (
    MAP,
    SENSOR_LEAD_SECONDS,
    get_mmsi,
    write_raw_files,
)
from tidetune.maritime.mfgcn.simulator.traffic import OWN
from tidetune.maritime.sensors import video
from tidetune.maritime.sensors.point_clouds import read_point_cloud
from tidetune.storage.datasets.reader import open_dataset


@pytest.fixture(scope="module")
def raw_root(tmp_path_factory):
    return tmp_path_factory.mktemp("sensors") / "raw"


@pytest.fixture(scope="module")
def stages(raw_root):
    return write_raw_files(raw_root, scene_count=16)


@pytest.fixture(scope="module")
def files(raw_root, stages):
    return AuxiliaryOptions(
        waterway=raw_root / "waterway.geojson",
        gauge=[raw_root / "gauge.csv"],
        lidar=[raw_root / "lidar"],
        video=[raw_root / "video"],
    )


@pytest.fixture(scope="module")
def dataset(raw_root, stages):
    names = {"ais": "ais.csv", "waterway": "waterway.geojson", "gauge": "gauge.csv"}
    names |= {"lidar": "lidar", "video": "video"}
    options = [part for option, name in names.items() for part in (f"--{option}", raw_root / name)]
    check = run_data_command("import", "mfgcn", raw_root.parent / "data", *options, "--json")[
        "check"
    ]
    assert (check["repeats"], check["giveaways"]) == ({}, [])
    return open_dataset(raw_root.parent / "data")


@pytest.fixture
def importer(tmp_path, raw_root, files):
    def run_import(ais=raw_root / "ais.csv", **overrides):
        return import_ais(
            tmp_path / "data", [ais], extra=replace(files, **overrides), overwrite=True
        )

    return run_import


def iter_instants(dataset, stages):
    """Yield (scene, time, labels, latest features) for each scored instant of each own ship."""
    overrides = {"window": 1, "neighbours": 0}
    kinds = build_node_kinds(dataset.info, build_params(**overrides))
    names = [f"{kind.name}.{feature}" for kind in kinds for feature in kind.features]
    by_vessel_hash = {hash_vessel(get_mmsi(stage, OWN)): stage for stage in stages}
    for split in SPLIT_PARTS:
        rows = load_samples(dataset, split, **overrides)
        for ship, time, margins, nodes in zip(
            *(rows[key] for key in ("ship", "time", "margins", "nodes")), strict=True
        ):
            if (stage := by_vessel_hash.get(ship)) and 0 <= time - stage.start < 290:
                labels = dict(zip(dataset.info["tasks"], margins < 0, strict=True))
                yield (
                    stage,
                    time - stage.start,
                    labels,
                    dict(zip(names, nodes[0].astype(float), strict=True)),
                )


def test_four_sensor_import_and_search_end_to_end(tmp_path, dataset):
    assert list(dataset.info["sensors"]) == ["ais", "video", "lidar", "water"]
    search = {"name": "own", "model": "mfgcn", "data": dataset.uri, "confirm": False}
    search |= {
        "budget": {"trials": 2, "epochs": 1},
        "space": {"interval": [5, 10], "batch_size": 256},
    }
    (tmp_path / "search.yaml").write_text(json.dumps(search))
    for arguments in (["search", "search.yaml"], ["trials", "own", "--json"]):
        command = [sys.executable, "-m", "tidetune", *arguments]
        process = subprocess.run(
            command, capture_output=True, text=True, cwd=tmp_path, env=os.environ
        )
        assert process.returncode == 0, process.stderr
    trials = json.loads(process.stdout)
    assert [trial["state"] for trial in trials] == ["completed"] * 2
    assert all(
        0 < trial["metrics"][f"ap_{task}"] <= 1
        for trial in trials
        for task in dataset.info["tasks"]
    )


@pytest.mark.parametrize("use_event_labels", [False, True])
def test_labels_match_ground_truth(raw_root, dataset, importer, stages, use_event_labels):
    if use_event_labels:
        dataset = importer(labels=raw_root / "labels.csv", lidar=(), video=())
    ground_truth = {
        stage.name: compute_horizon_labels(stage.clearance[None])[0][0] < 0 for stage in stages
    }
    tasks = TASKS if use_event_labels else ("deviation", "bridge")
    pairs = np.array(
        [
            [
                (
                    labels[task],
                    ground_truth[stage.name][LABEL_TIMES.searchsorted(time), TASKS.index(task)],
                )
                for task in tasks
            ]
            for stage, time, labels, _ in iter_instants(dataset, stages)
        ]
    )
    intersection, union = pairs.all(axis=2).sum(axis=0), pairs.any(axis=2).sum(axis=0)
    print(tasks, intersection, union)
    assert (intersection > 10).all() and (intersection / union > 0.8).all()


def test_readings_align_with_vessel_and_time(dataset, stages):
    errors = []
    for stage, time, _, features in iter_instants(dataset, stages):
        ship, buoy_clearance = stage.get_ships(time)[OWN], 4 * stage.clearance[time + 160, 0]
        expected = {
            "water.level": stage.get_water_level(time),
            "lidar.height": ship.height,
            "lidar.speed": ship.speed,
        }
        expected |= {"lidar.room_to_buoys": buoy_clearance, "video.room_to_buoys": buoy_clearance}
        expected |= {
            "ais.room_to_buoys": buoy_clearance,
            "lidar.age": SENSOR_LEAD_SECONDS,
            "video.age": SENSOR_LEAD_SECONDS,
        }
        errors.append([features[name] - value for name, value in expected.items()])
    assert (np.isfinite(errors).sum(axis=0) > 100).all()
    assert (
        np.nanmedian(np.abs(errors), axis=0) < [0.03, 0.2, 0.1, 0.3, 1.5, 2, 0.002, 0.002]
    ).all()


def test_future_readings_do_not_affect_features(tmp_path, raw_root, dataset, importer, stages):
    """After each scene's midpoint, LiDAR and video are removed and gauge levels are corrupted."""
    truncated = tmp_path / "cut"
    shutil.copytree(
        raw_root / "lidar",
        truncated / "lidar",
        ignore=lambda _, names: [n for n in names if n[11:15] > "0230" and n[11] == "0"],
    )
    (truncated / "video").mkdir()
    for path in (raw_root / "video").iterdir():
        lines = [line for line in path.read_text().splitlines() if int(line.split(",")[0]) <= 621]
        (truncated / "video" / path.name).write_text("\n".join(lines))
    lines = (raw_root / "gauge.csv").read_text().splitlines()
    (truncated / "gauge.csv").write_text(
        "\n".join(line[:19] + ",0" if line[14:16] == "06" else line for line in lines)
    )
    other = importer(
        labels=raw_root / "labels.csv",
        lidar=[truncated / "lidar"],
        video=[truncated / "video"],
        gauge=[truncated / "gauge.csv"],
    )
    original, changed = (
        {
            (stage.name, time): [value for name, value in features.items() if "lane" not in name]
            for stage, time, _, features in iter_instants(source, stages)
        }
        for source in (dataset, other)
    )
    same = {key: np.array_equal(original[key], changed[key], equal_nan=True) for key in original}
    assert all(is_same for (_, time), is_same in same.items() if time <= 150)
    assert not all(same.values())


def test_georeferenced_scan_matches_scanner_frame(tmp_path, raw_root, importer, stages):
    stage, crs = stages[1], CRS.from_epsg(32631)
    directory, site = (
        tmp_path / stage.name,
        json.loads((raw_root / "waterway.geojson").read_text()),
    )
    directory.mkdir()
    for path in sorted((raw_root / "lidar" / stage.name).iterdir())[2:6]:
        cloud = read_point_cloud(path)
        degrees = MAP.unproject_points(
            stage.mast + cloud.points[:, :2] @ [1, 1j] * stage.view_direction
        )
        las = laspy.create(point_format=0)
        las.header.add_crs(crs)
        las.x, las.y = Transformer.from_crs(4326, crs, always_xy=True).transform(*degrees)
        las.z, las.intensity = (
            cloud.points[:, 2] + SCANNER_ELEVATION + 40,
            cloud.intensity.astype(int),
        )
        las.write(directory / f"{path.stem}.laz")
    with pytest.raises(InputError, match='"gauge_zero"'):
        importer(lidar=[directory], video=())
    site["features"][6]["properties"]["gauge_zero"] = 40
    (tmp_path / "site.json").write_text(json.dumps(site))
    instants = iter_instants(
        importer(
            lidar=[directory],
            video=(),
            waterway=tmp_path / "site.json",
            labels=raw_root / "labels.csv",
        ),
        [stage],
    )
    errors = [
        (
            f["lidar.height"] - stage.get_ships(t)[OWN].height,
            f["lidar.room_to_buoys"] - 4 * stage.clearance[t + 160, 0],
        )
        for _, t, _, f in instants
    ]
    assert (np.nanmedian(np.abs(errors), axis=0) < [0.3, 0.5]).all()


def test_default_staleness_keeps_slow_sensors_present(importer, dataset):
    def count_present(data, sensor):
        tables = [load_samples(data, split, interval=7, window=1) for split in SPLIT_PARTS]
        kinds = build_node_kinds(data.info, build_params())
        column = next(kind.columns.start for kind in kinds if kind.name == sensor)
        return sum(np.isfinite(rows["nodes"][:, 0, column]).sum() for rows in tables)

    strict = importer(staleness=0.1)
    assert dataset.info["sensors"]["video"]["staleness"] == 5
    for sensor in ("video", "lidar"):
        assert count_present(dataset, sensor) > 3 * count_present(strict, sensor) > 0


def test_inference_import_defaults_to_model_staleness(tmp_path, raw_root, files, importer):
    model = SimpleNamespace(info=importer(lidar=(), staleness=0.1).info)
    extra = replace(files, lidar=())
    dataset = import_ais(tmp_path / "new", [raw_root / "ais.csv"], extra=extra, model=model)
    assert dataset.info["sensors"]["video"]["staleness"] == 0.1


def test_video_import_runs_detector(tmp_path, raw_root, importer, stages, monkeypatch):
    """The stub detector boxes all pixels but water and sky, in half-resolution frames."""

    def detect_boxes(image):
        pixels = np.asarray(image, int)
        rows, columns = np.nonzero((pixels[..., 2] - pixels[..., 0] < 12) | (pixels[..., 2] < 70))
        return np.array([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]], float)

    def compute_cost(scene, time):
        ships = scene.get_ships(time)
        return abs(abs(ships[OWN].position - scene.mast) - 200) + 1e3 * (
            len(ships) > 1 or scene.get_bounding_box(ships[OWN], time) is None
        )

    stage, time = min(
        ((s, t) for s in stages for t in range(0, 290, 10)), key=lambda pair: compute_cost(*pair)
    )
    path = tmp_path / f"{stage.name}_{stage.start + time}.mp4"
    with av.open(path, "w") as clip:
        stream = clip.add_stream(
            "mpeg4", rate=1, width=IMAGE_SIZE[0] // 2, height=IMAGE_SIZE[1] // 2, bit_rate=10**7
        )
        frame = stage.render_frame(time, np.random.default_rng(0))[::2, ::2].copy()
        clip.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")) + stream.encode())
    monkeypatch.setattr(video, "Detector", lambda name: detect_boxes)
    instants = iter_instants(
        importer(video=[path], lidar=(), labels=raw_root / "labels.csv"), [stage]
    )
    clearances = {t: f["video.room_to_buoys"] for _, t, _, f in instants if f["video.age"] == 0}
    assert clearances == {time: pytest.approx(4 * stage.clearance[time + 160, 0], abs=4)}


def test_import_rejects_invalid_auxiliary_inputs(tmp_path, raw_root, importer):
    def write_file(name, *lines):
        (tmp_path / name).write_text("\n".join(lines))
        return tmp_path / name

    stale_boxes = write_file("reach000_20240304T080000.500Z.txt", "1,1,600,300,50,20")
    for overrides, message in [
        ({"waterway": None}, "No position is defined for the camera"),
        (
            {"video": [stale_boxes], "staleness": 0.1},
            "over 0.1 s before a whole second.*--staleness",
        ),
        ({"gauge": [write_file("a.csv", "time,level_m", "2020-01-01 00:00Z,1")]}, "no reading in"),
        (
            {"gauge": [write_file("b.csv", "time,level_m", "2020-01-01 00:00,1")]},
            "--gauge-timezone",
        ),
        (
            {"labels": write_file("c.csv", "mmsi,start", "9,2024-03-04 08:00Z")},
            "1 of 1 events label",
        ),
        ({"labels": write_file("d.csv", "mmsi,Anfang", "9,1")}, r"--column labels\.start="),
        ({"horizon": (60, 10)}, "--horizon 60 10"),
    ]:
        with pytest.raises(InputError, match=message):
            importer(**{"lidar": ()} | overrides)


def test_task_missing_from_split_is_excluded_with_note(tmp_path, raw_root, importer):
    lines = (raw_root / "labels.csv").read_text().splitlines()
    (tmp_path / "labels.csv").write_text("\n".join([*lines, lines[1].rpartition(",")[0] + ",fire"]))
    info = importer(labels=tmp_path / "labels.csv", lidar=(), video=()).info
    assert info["tasks"] == sorted(TASKS)
    assert any("The task fire is excluded" in note for note in info["notes"])


def test_duplicate_segments_stay_in_one_split(tmp_path):
    replay = [fixes | {"time": fixes["time"] + 86_400} for fixes in build_encounters(4)]
    dataset = write_segments(
        tmp_path / "data",
        build_log(*build_encounters(20)),
        build_log(*replay, *build_encounters(4, first=300)),
    )
    assert any("duplicate one in another split" in note for note in dataset.info["notes"])
    assert run_data_command("show", dataset.uri, "--json")["check"]["repeats"] == {}
    test_vessels = pa.concat_tables(dataset.iter_tables("test"))["vessel"].to_pylist()
    assert sum(name in ("up-0", "up-1", "up-2", "up-3") for name in test_vessels) < 4
    assert "up-300" in test_vessels


def test_interrupted_import_preserves_existing_dataset(tmp_path, raw_root, importer):
    def raise_interrupt(stage, process, total):
        if stage == "Writing" and process > 3:
            raise KeyboardInterrupt

    old, paths_before = importer(lidar=(), video=()), set(tmp_path.rglob("*"))
    with pytest.raises(KeyboardInterrupt):
        import_ais(old.uri, [raw_root / "ais.csv"], overwrite=True, on_progress=raise_interrupt)
    assert (open_dataset(old.uri).fingerprint, set(tmp_path.rglob("*"))) == (
        old.fingerprint,
        paths_before,
    )
