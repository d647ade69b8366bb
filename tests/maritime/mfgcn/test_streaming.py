import gc
import gzip
import json
import signal
import subprocess
import tracemalloc
from copy import copy
from dataclasses import replace
from datetime import datetime

import numpy as np
import pyarrow as pa
import pytest
import torch

from tests.maritime.mfgcn.helpers import MIDNIGHT, build_model
from tests.maritime.nmea_fixtures import (
    encode_position,
    encode_tag_blocks,
    generate_river_feed,
    train_and_export,
)
from tests.runners import invoke_cli, start_cli, wait_for_cli
from tidetune.core.errors import InputError
from tidetune.inference.model import load
from tidetune.maritime.mfgcn.data.encounters import NEIGHBOR_RADIUS
from tidetune.maritime.mfgcn.data.segments import hash_vessel
from tidetune.maritime.mfgcn.importer.ais_import import import_ais
from tidetune.maritime.mfgcn.importer.auxiliary_inputs import AuxiliaryOptions
from tidetune.maritime.mfgcn.streaming import watch
from tidetune.storage.datasets.reader import open_dataset

START = MIDNIGHT + 86_400


@pytest.fixture(scope="module", autouse=True)
def single_thread():
    """Restore the thread count afterwards, since the `watch` command sets it process-wide."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def reports():
    """Reports with gaps, drift, duplicates, missing course or speed, and a returning ship."""
    rng, entries = (
        np.random.default_rng(0),
        generate_river_feed(1200, seed=1, start=START, interval=150),
    )
    entries = [item for item in entries if rng.random() > 0.2 and not 600 < item[0] - START < 645]
    for time in START + np.arange(0, 1200, 9):
        overrides = rng.choice([{}, {"course": 360}, {"speed": 102.3}, {"lat": 49.1}, {"lat": 10}])
        entries.append((time, encode_position(7, (time - START - 600) * 2j, 2j, **overrides)))
    entries += [
        (START + 3000 + time, encode_position(200_100_000, time * 3j, 3j))
        for time in range(0, 90, 10)
    ]
    return sorted(entries + entries[::17], key=lambda item: item[0])


@pytest.fixture(scope="module")
def directory(tmp_path_factory, reports):
    directory = tmp_path_factory.mktemp("watch")
    (directory / "past.log").write_bytes(encode_tag_blocks(generate_river_feed(7200)))
    (directory / "now.log.gz").write_bytes(gzip.compress(encode_tag_blocks(reports)))
    return directory


@pytest.fixture(scope="module")
def dataset(directory):
    return import_ais(directory / "data", [directory / "past.log"], [directory / "now.log.gz"])


@pytest.fixture(scope="module")
def model(dataset, directory):
    return load(train_and_export(dataset, directory, width=8, graphs=2))


@pytest.fixture(scope="module")
def lines(model, directory):
    return list(watch(model, directory / "now.log.gz", everything=True))


def get_timestamp(line):
    return datetime.fromisoformat(line["time"]).timestamp()


def assert_matches_batch(lines, model, dataset):
    samples = model.samples(pa.concat_tables(dataset.iter_tables("test")))
    keys = zip(samples["ship"].tolist(), samples["time"].tolist(), strict=True)
    batch = dict(zip(keys, model.probabilities(samples)[:, 0], strict=True))
    streamed = {
        (hash_vessel(line["vessel"]), get_timestamp(line)): line["probability"] for line in lines
    }
    assert len(lines) == len(batch) > 500
    assert np.ptp(list(batch.values())) > 0.01
    assert streamed == pytest.approx(batch, abs=1e-6)


def copy_with_params(model, dataset, **changes):
    """Return an untrained copy of `model`, whose random weights depend on every feature."""
    variant, params = copy(model), model.settings | changes
    arrays = model.decode_rows(pa.concat_tables(dataset.iter_tables("test")))
    samples = model.task.view(arrays, params, False)
    module = build_model(model.task, samples, params)
    variant.settings, variant.samples = params, lambda rows: samples
    variant.probabilities = lambda batch: (
        module({"nodes": torch.from_numpy(batch["nodes"])}).sigmoid().detach().numpy()
    )
    return variant


def test_streaming_matches_batch(lines, model, dataset):
    assert_matches_batch(lines, model, dataset)
    assert [get_timestamp(line) for line in lines] == sorted(map(get_timestamp, lines))


@pytest.mark.parametrize(
    "changes",
    [
        {"interval": 5, "window": 3, "neighbours": 6},
        {"interval": 7, "features": "key"},
        {"interval": 45, "window": 6, "neighbours": 0},
    ],
    ids=str,
)
def test_chunked_streaming_matches_batch_for_any_params(model, dataset, reports, changes):
    variant = copy_with_params(model, dataset, **changes)
    chunk_source = (
        encode_tag_blocks(reports[offset : offset + 40]) for offset in range(0, len(reports), 40)
    )
    assert_matches_batch(list(watch(variant, chunk_source, everything=True)), variant, dataset)


@pytest.mark.parametrize("use_for_option", [True, False])
def test_streaming_matches_import_for_brief_encounters(
    dataset, directory, tmp_path, use_for_option
):
    """Each ship first reports while receding. With interval=7, most steps miss the 5 s grid."""
    rng = np.random.default_rng(0)
    reports = [(START + time, encode_position(7, time * 2j, 2j)) for time in range(0, 1800, 10)]
    for offset in range(0, 1700, 17):
        position = NEIGHBOR_RADIUS - 8 * (30 + rng.uniform(0, 5)) + 2j * offset
        reports += [
            (
                START + offset + time,
                encode_position(1000 + offset, position + (8 + 2j) * time, 8 + 2j),
            )
            for time in range(0, 40, 10)
        ]
    log = tmp_path / "now.log"
    export = train_and_export(dataset, tmp_path, width=8, graphs=2, interval=7)
    sources = ["--ais", log, "--for", export]
    if not use_for_option:
        sources = ["--ais", directory / "past.log", "--test-ais", log]
        # The test split needs a positive example.
        reports += generate_river_feed(1200, seed=1, start=START + 3600, interval=150)
    log.write_bytes(encode_tag_blocks(sorted(reports, key=lambda report: report[0])))
    result = invoke_cli("data", "import", "mfgcn", tmp_path / "new", *sources)
    assert result.code == 0, result.err
    model = load(export)
    assert model.settings["interval"] == 7
    assert_matches_batch(
        list(watch(model, log, everything=True)), model, open_dataset(tmp_path / "new")
    )


def test_late_reports_are_independent_of_chunk_boundaries(model, reports, lines):
    rng = np.random.default_rng(0)
    delays = rng.choice([0, 8, 25, 100], len(reports), p=[0.85, 0.05, 0.05, 0.05])
    late = encode_tag_blocks(
        reports[index] for index in np.argsort([time for time, _ in reports] + delays)
    )
    unchunked = watch(model, [late], everything=True)
    chunked = watch(model, [late[i : i + 1201] for i in range(0, len(late), 1201)], everything=True)
    assert list(chunked) == list(unchunked) != lines
    assert chunked.summary() == unchunked.summary()
    assert unchunked.summary()["late"] > 30


def test_late_report_applies_on_arrival_unless_within_wait(model, reports, lines):
    delayed = [item for item in reports if 200 < item[0] - START < 260][::5]
    on_time = [item for item in reports if item not in delayed]
    index = sum(time < START + 265 for time, _ in on_time)
    late = [encode_tag_blocks(on_time[:index] + delayed + on_time[index:])]
    actual = list(watch(model, late, everything=True))
    assert actual != lines
    tail_count = sum(get_timestamp(line) > START + 260 for line in lines)
    assert actual[-tail_count:] == lines[-tail_count:]
    assert list(watch(model, late, everything=True, wait=70)) == lines


def test_outlier_timestamps_and_noise_are_dropped_and_counted(model, reports, lines):
    corrupted = list(reports)
    for index, time in [(200, 4e9), (300, 1e9), (400, START + 7200)]:
        corrupted.insert(index, (time, reports[index][1]))
    monitor = watch(model, [b"\0\xff noise\n", encode_tag_blocks(corrupted)], everything=True)
    assert list(monitor) == lines
    dropped = monitor.summary()["dropped"]
    assert dropped["reports out of step with the feed's time"] == 3
    assert dropped["lines that are not AIS"] == 1


def test_replayed_feed_repeats_no_prediction(model, reports, lines):
    monitor = watch(model, [encode_tag_blocks(reports * 2)], everything=True)
    assert list(monitor) == lines
    assert monitor.summary()["warnings"] == sum(line["warning"] for line in lines)
    assert monitor.summary()["dropped"]["predictions repeated after a reset"] == len(lines)


def test_clock_correction_loses_no_prediction(model):
    def build_track(offset):
        return [(START + t, encode_position(7, offset + 3j * t, 3j)) for t in range(0, 600, 2)]

    first, second = (encode_tag_blocks(build_track(offset)) for offset in (0, 1800j))
    expected = [line for log in (first, second) for line in watch(model, [log], everything=True)]
    assert list(watch(model, [first, second], everything=True)) == expected


def test_departed_ships_are_evicted(model):
    sentences = [encode_position(100 + mmsi, mmsi % 40 * 1000j) for mmsi in range(800)]
    traced_bytes, ship_counts = [], []

    def iter_chunks():
        for hour in range(20):
            subset = sentences[40 * hour :][:40]
            yield encode_tag_blocks(
                (START + 3600 * hour + t, item) for t in range(0, 50, 10) for item in subset
            )
            if hour in (5, 19):
                gc.collect()
                traced_bytes.append(tracemalloc.get_traced_memory()[0])
                ship_counts.append(monitor.summary()["ships"])

    monitor = watch(model, iter_chunks())
    tracemalloc.start()
    assert sum(1 for _ in monitor) == monitor.summary()["warnings"]
    tracemalloc.stop()
    assert ship_counts == [40, 40]
    assert traced_bytes[1] - traced_bytes[0] < 60_000


def test_command_prints_warnings_and_drop_reasons(directory, model, lines):
    result = invoke_cli("watch", directory / "model", directory / "now.log.gz")
    warnings = list(map(json.loads, result.out.splitlines()))
    threshold = model.thresholds["close_quarters"]
    assert warnings == [line for line in lines if line["probability"] > threshold]
    assert 0 < len(warnings) < len(lines)
    assert f"{len(warnings):,} warnings in {len(lines):,} graphs" in result.err
    assert "position drift" in result.err


def test_prediction_includes_position_and_neighbors(model):
    times = range(0, 60, 10)
    ships = {1: (-300, 3), 2: (300 + 20j, -3), 3: (9000, 0)}
    reports = [
        (START + t, encode_position(n, x0 + v * t, v + 0j))
        for t in times
        for n, (x0, v) in ships.items()
    ]
    actual = list(watch(model, [encode_tag_blocks(reports)], everything=True))
    assert {(line["vessel"], *line["neighbours"]) for line in actual} == {("1", "2"), ("2", "1")}
    assert (actual[0]["lat"], actual[0]["lon"]) == pytest.approx((49, 1.4959), abs=1e-5)


def test_pipe_output_is_unbuffered_and_sigint_prints_summary(directory, reports, lines):
    process = start_cli("watch", directory / "model", "-", "--all", stdin=subprocess.PIPE)
    process.stdin.write(encode_tag_blocks(reports[:12]).decode())
    process.stdin.flush()
    assert json.loads(process.stdout.readline()) == lines[0]
    process.send_signal(signal.SIGINT)
    process.wait()
    message = wait_for_cli(process).expect_error(1)
    assert "positions" in message and "Stopped." in message


def test_broken_pipe_exits_cleanly(directory, model):
    process = start_cli("watch", directory / "model", directory / "past.log", "--all")
    process.stdout.readline()
    process.stdout.close()
    assert (process.wait(), process.stderr.read()) == (0, "")


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, (), "Cannot read"),
        (b"", (), "it is empty"),
        (b"mmsi,lat,lon\n1,49,1.5\n", (), "2 lines that are not AIS"),
        (
            encode_tag_blocks([(START, encode_position(1, lat=-33))]),
            (),
            "within 1,000 km of latitude 49.0",
        ),
        (b"", ("--wait", "-1"), "from 0 to 120"),
        (b"", ("--timezone", "Paris"), "Europe/Paris"),
    ],
)
def test_watch_rejects_invalid_input(directory, model, tmp_path, content, options, message):
    if content is not None:
        (tmp_path / "log").write_bytes(content)
    assert (
        message
        in invoke_cli("watch", directory / "model", tmp_path / "log", *options).expect_error()
    )


def test_coverage_notes_appear_while_streaming(model):
    for latitude, message in {-33: "Most ships are skipped", 51: "off the lanes"}.items():
        sentence = encode_position(1, velocity=1j, lat=latitude)
        monitor = watch(
            model, [encode_tag_blocks((START + 10 * step, sentence) for step in range(150))]
        )
        next(lines for lines in monitor.iter_batches() if monitor.notes)
        assert message in monitor.notes[0]


def copy_with_manifest(model, /, **changes):
    variant = copy(model)
    variant.export = replace(model.export, **changes)
    variant.info, variant.settings = variant.export.info, variant.export.settings
    return variant


def test_watch_rejects_model_requiring_non_ais_inputs(model):
    ais, gauge = model.info["sensors"]["ais"], {"channels": ["level"], "staleness": 3600}
    with_chart = ais | {"channels": [*ais["channels"], "room_ahead"]}
    for message, changes in {
        "only mfgcn": {"model": "maft"},
        "no map center": {"info": {"sensors": {"ais": ais}}},
        "room_ahead from a chart": {"info": model.info | {"sensors": {"ais": with_chart}}},
        "reads water": {"info": model.info | {"sensors": {"ais": ais, "water": gauge}}},
    }.items():
        with pytest.raises(InputError, match=message):
            watch(copy_with_manifest(model, **changes), [])


def test_ais_only_model_runs_despite_gauge_in_dataset(directory):
    levels = [f"{time},{2 + time % 7 / 10}" for time in range(MIDNIGHT, START + 4000, 600)]
    (directory / "gauge.csv").write_text("\n".join(["time,level_m", *levels]))
    extra = AuxiliaryOptions(gauge=[directory / "gauge.csv"])
    logs = [directory / "past.log"], [directory / "now.log.gz"]
    dataset = import_ais(directory / "gauged", *logs, extra=extra)
    ais_model = load(
        train_and_export(dataset, directory / "alone", width=8, graphs=2, sensors="ais")
    )
    assert_matches_batch(list(watch(ais_model, logs[1][0], everything=True)), ais_model, dataset)


@pytest.mark.slow
def test_streaming_matches_batch_on_seine_log(shared_data, tmp_path):
    *train_logs, test_log = sorted((shared_data / "ais_nmea").glob("ais_vernon_*.log.gz"))
    dataset = import_ais(tmp_path / "data", train_logs, [test_log], timezone="Europe/Paris")
    model = load(train_and_export(dataset, tmp_path, calm_share=0.2))
    actual = list(watch(model, test_log, everything=True, timezone="Europe/Paris"))
    assert_matches_batch(actual, model, dataset)
