from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tidetune
from tests.dashboards.browser import launch_chromium, open_page
from tests.runners import invoke_cli, search_in_process
from tidetune.core.splits import SPLIT_PARTS
from tidetune.maritime.explain.maft import compute_marginals
from tidetune.maritime.explain.mfgcn import find_intervals
from tidetune.maritime.maft.generate import generate_dataset as generate_scenes
from tidetune.maritime.maft.nn.attention import compute_attention_weights
from tidetune.maritime.maft.nn.fusion import Fusion
from tidetune.maritime.maft.sensors import SENSORS
from tidetune.maritime.maft.task import MaftTask
from tidetune.maritime.mfgcn.data.segments import GRID
from tidetune.maritime.mfgcn.generate import generate_dataset as generate_segments
from tidetune.storage.datasets.reader import Dataset
from tidetune.storage.datasets.writer import write_dataset
from tidetune.storage.exports import WEIGHTS, read_export, write_export

MARKUP = '</script><img src=x onerror="alert(1)">\'&amp;%{x}[b]'
TOLERANCE = 2e-5


def export_model(directory, dataset, **space):
    search = {"name": "small", "model": dataset.model, "data": dataset.uri, "space": space}
    search |= {"budget": {"trials": 2, "epochs": 2}, "confirm": False}
    search_in_process(search, dataset, directory / "store").export(directory / "model", number=1)
    return directory / "model"


def rewrite_dataset(dataset, directory, transform=lambda rows: rows, info=None, **options):
    tables = [
        (split, transform(rows)) for split in SPLIT_PARTS for rows in dataset.iter_tables(split)
    ]
    return write_dataset(directory, dataset.model, tables, info or dataset.info, **options)


def set_columns(rows, **columns):
    return pa.table({name: rows[name] for name in rows.column_names} | columns)


def rebuild_export(model, directory, info=None, **params):
    """Export an untrained MAFT with overridden `params` or `info`."""
    export, files = read_export(model)
    info = info or export.info
    export = replace(export, settings=export.settings | params, info=info, classes=info["classes"])
    torch.manual_seed(0)
    weights = safetensors.torch.save(MaftTask(info).build(export.settings).state_dict())
    base_files = files if export.settings["encoders"] == "frozen" else {}
    return write_export(directory, export, base_files | {WEIGHTS: weights})


def predict_probabilities(model, rows):
    """Return the probabilities from `predict`, with shape [sample, class]."""
    loaded_model = tidetune.load(model)
    predictions = loaded_model.predict(rows)
    return np.column_stack([predictions[f"probability_{name}"] for name in loaded_model.classes])


def get_row(dataset, index, split="test"):
    return pa.concat_tables(dataset.iter_tables(split)).slice(index, 1)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    dataset = generate_scenes(tmp_path_factory.mktemp("scenes"), groups=20, image_size=32)
    return rewrite_dataset(dataset, tmp_path_factory.mktemp("shards"), shard_bytes=12_000)


@pytest.fixture(scope="module")
def maft(scenes, tmp_path_factory):
    space = {"encoders": "frozen", "pretrained": False, "lr": [1e-2, 2e-2]}
    return export_model(
        tmp_path_factory.mktemp("maft"), scenes, layers=2, heads=2, width=16, **space
    )


@pytest.fixture(scope="module")
def segments(tmp_path_factory):
    dataset = generate_segments(
        tmp_path_factory.mktemp("segments"), segments=30, abnormal_share=0.5
    )
    # Reverse the rows: the generator puts abnormal segments first, where row 0 would select one.
    return rewrite_dataset(
        dataset,
        tmp_path_factory.mktemp("reversed"),
        lambda rows: rows.take(list(reversed(range(len(rows))))),
    )


@pytest.fixture(scope="module")
def mfgcn(segments, tmp_path_factory):
    directory = tmp_path_factory.mktemp("mfgcn")
    return export_model(
        directory, segments, graphs=2, width=8, window=2, interval=20, lr=[1e-2, 2e-2]
    )


@pytest.fixture(autouse=True)
def float32_precision(monkeypatch):
    """Disable bf16, which only some CPUs support: its rounding would mask small errors."""
    monkeypatch.setattr(MaftTask, "mixed_precision", False, raising=False)


@pytest.fixture
def explainer(tmp_path):
    def run_explain(model, data, *options):
        data = getattr(data, "uri", data)
        return invoke_cli("explain", model, data, "--out", tmp_path / "page.html", *options)

    return run_explain


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


def compute_attention(fusion, tokens):
    """Run `nn.MultiheadAttention` on present `tokens`; return [layer, head, query, key] weights."""
    per_layer = []
    for layer in fusion.layers:
        reference = nn.MultiheadAttention(tokens.shape[-1], layer.heads)
        reference.in_proj_weight = layer.query_key_value.weight
        reference.in_proj_bias = layer.query_key_value.bias
        reference.out_proj = layer.attention_out
        inputs = layer.attention_norm(tokens) if layer.pre_norm else tokens
        attended, weights = reference(inputs, inputs, inputs, average_attn_weights=False)
        per_layer.append(weights.detach().numpy())
        tokens = tokens + attended if layer.pre_norm else layer.attention_norm(tokens + attended)
        inputs = layer.feed_forward_norm(tokens) if layer.pre_norm else tokens
        tokens = tokens + layer.contract(layer.expand(inputs).relu())
        tokens = tokens if layer.pre_norm else layer.feed_forward_norm(tokens)
    return np.stack(per_layer)


def select_tokens(fusion, tokens, present):
    return (torch.cat([fusion.cls_token[None], tokens]) + fusion.modality_embeddings)[
        [True, *present], :
    ]


@given(
    st.integers(1, 3), st.booleans(), st.lists(st.booleans(), min_size=1, max_size=4).filter(any)
)
def test_attention_matches_torch_multihead_attention(layers, pre_norm, present):
    torch.manual_seed(0)
    fusion = Fusion(len(present), layers=layers, heads=4, width=16, dropout=0.5, pre_norm=pre_norm)
    for parameter in fusion.eval().parameters():
        nn.init.normal_(parameter, std=0.4)
    tokens = torch.randn(len(present), 16)
    actual = compute_attention_weights(
        fusion, lambda: fusion(tokens[None], torch.tensor([present])), np.array(present)
    )
    expected = compute_attention(fusion, select_tokens(fusion, tokens, present))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert not any(module._forward_hooks for module in fusion.modules())


def test_attention_covers_only_enabled_sensors(explainer, maft, scenes):
    actual = explainer(maft, scenes, "--row", 2, "--without", "SAR", "--json").json
    model = tidetune.load(maft)
    samples = {name: torch.tensor(item) for name, item in model.samples(get_row(scenes, 2)).items()}
    tokens, fusion = model.module.encode_sensors(samples)[0][0], model.module.fusion
    expected = compute_attention(fusion, select_tokens(fusion, tokens, [True, False, True, True]))
    assert actual["attention"]["tokens"] == ["[CLS]", "aerial", "acoustic", "ais"]
    np.testing.assert_allclose(actual["attention"]["layers"], expected.mean(axis=1), atol=TOLERANCE)
    cls_row = expected[-1, :, 0, 1:].sum(axis=0)
    np.testing.assert_allclose(
        list(actual["importance"].values()), cls_row / cls_row.sum(), atol=TOLERANCE
    )


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"encoders": "finetune", "sensors": "sar+ais"},
        {"encoders": "finetune", "sensors": "aerial+sar+ais", "fusion": "early"},
        {"fusion": "mid"},
        {"fusion": "decision"},
    ],
    ids=["trained", "finetuned", "early", "mid", "decision"],
)
def test_sensor_ablations_match_predict(explainer, maft, scenes, tmp_path, params):
    model = rebuild_export(maft, tmp_path / "model", **params) if params else maft
    actual = explainer(model, scenes, "--row", 3, "--json").json
    assert (actual["attention"] is None) == (actual["importance"] is None) == ("fusion" in params)
    row, sensors = get_row(scenes, 3), list(actual["sensors"])
    subsets = [sensors, *(set(sensors) - {name} for name in sensors), *({name} for name in sensors)]
    masked_rows = [
        set_columns(row, **{n: pa.nulls(1, row[n].type) for n in SENSORS if n not in subset})
        for subset in subsets
    ]
    baseline, *others = predict_probabilities(model, pa.concat_tables(masked_rows))
    np.testing.assert_allclose(list(actual["probabilities"].values()), baseline, atol=TOLERANCE)
    top_index = list(actual["probabilities"]).index(actual["prediction"])
    ablations = [*actual["without"].values(), *actual["alone"].values()]
    np.testing.assert_allclose(
        [(item["probability"], item["confidence"], item["change"]) for item in ablations],
        [(item[top_index], item.max(), item[top_index] - baseline[top_index]) for item in others],
        atol=TOLERANCE,
    )
    assert max(abs(item["change"]) for item in ablations) > 10 * TOLERANCE


def test_absent_maft_sensor_equals_disabled_sensor(explainer, maft, scenes, tmp_path):
    pq.write_table(get_row(scenes, 0).select(["aerial", "sar", "ais"]), tmp_path / "new.parquet")
    absent = explainer(maft, tmp_path / "new.parquet", "--json").json
    disabled = explainer(maft, scenes, "--without", "acoustic", "--json").json
    assert (absent["sensors"]["acoustic"], disabled["sensors"]["acoustic"]) == ("absent", "off")
    assert "label" not in absent["sample"] and absent["with_all"] is None
    for name in ("probabilities", "attention", "without"):
        assert absent[name] == disabled[name]
    assert (
        disabled["with_all"]["confidence"] == explainer(maft, scenes, "--json").json["confidence"]
    )
    options = [option for name in ("aerial", "sar", "ais") for option in ("--without", name)]
    assert (
        "Leave at least one enabled"
        in explainer(maft, tmp_path / "new.parquet", *options).expect_error()
    )


def test_row_selection_matches_predict_index_and_reads_one_shard(
    explainer, maft, scenes, monkeypatch
):
    identities = tidetune.load(maft).predict(scenes.uri).select(["split", "row", "group", "label"])
    identities, reads, original_read = identities.to_pylist(), [], Dataset.read_shard
    monkeypatch.setattr(
        Dataset, "read_shard", lambda *args: reads.append(args) or original_read(*args)
    )
    last_rows = {row["split"]: row for row in identities}
    test_rows = [row for row in identities if row["split"] == "test"]
    label = last_rows["test"]["label"]
    assert len(scenes.get_shards(["test"])) > 2 and len(scenes.get_shards(["confirm"])) > 0
    for options, expected in [
        ((), test_rows[0]),
        (
            ("--split", "validation", "--row", last_rows["validation"]["row"]),
            last_rows["validation"],
        ),
        (("--label", label), next(row for row in test_rows if row["label"] == label)),
    ]:
        reads.clear()
        assert explainer(maft, scenes, *options, "--json").json["sample"] == expected
        assert len(reads) == 1
    options = "--group", last_rows["train"]["group"], "--label", last_rows["train"]["label"]
    assert explainer(maft, scenes, *options, "--json").json["sample"] == last_rows["train"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--row", 16), "The rows of the test split are 0 to 15."),
        (("--row", -1), "The rows of the test split are 0 to 15."),
        (("--label", "tug"), "The labels of the test split are correlated/cargo, "),
        (("--group", "nowhere"), "matches --group nowhere."),
        (("--split", "dev"), "There is no split named 'dev'"),
        (("--without", "radar"), "Give one of aerial, sar, acoustic, ais"),
        (("--out", "page.png"), "Name a .html file."),
    ],
)
def test_explain_rejects_invalid_options(explainer, maft, scenes, tmp_path, options, message):
    assert message in explainer(maft, scenes, *options).expect_error()
    assert not (tmp_path / "page.html").exists()


def test_explain_rejects_custom_task_and_mismatched_dataset(
    explainer, maft, scenes, segments, tmp_path
):
    export, files = read_export(maft)
    custom_export = write_export(tmp_path / "own", replace(export, model="mine:Task"), files)
    assert "a custom task, mine:Task" in explainer(custom_export, scenes).expect_error()
    assert "is a dataset for mfgcn" in explainer(maft, segments).expect_error()


def test_marginals_require_shared_name_components():
    paper = {"Dark Vessel-Cargo": 0.5, "Dark Vessel-Tug": 0.25, "Spoofing-Tug": 0.125}
    assert compute_marginals(paper) == {
        "anomaly_type": {"Dark Vessel": 0.75, "Spoofing": 0.125},
        "ship_type": {"Cargo": 0.5, "Tug": 0.375},
    }
    custom = {"fishing/day": 0.5, "fishing/night": 0.25, "moored/dusk": 0.25}
    assert compute_marginals(custom) == {"first_half": {"fishing": 0.75, "moored": 0.25}}
    assert compute_marginals({"non-compliant": 0.5, "semi-submerged": 0.5}) == {}
    assert compute_marginals({"normal": 0.5, "dark/tug": 0.25, "dark/cargo": 0.25}) == {}


@given(st.dictionaries(st.integers(0, 29), st.booleans()))
def test_intervals_cover_flagged_instants_and_are_maximal(flag_by_step):
    seconds = GRID * np.array(sorted(flag_by_step), int)
    flags = np.array([flag_by_step[second // GRID] for second in seconds], bool)
    actual = find_intervals(seconds, flags)
    assert [t for start, end in actual for t in range(start, end, GRID)] == list(seconds[flags])
    assert (np.diff(np.ravel(actual)) > 0).all()


def test_mfgcn_explanation_matches_predict(explainer, mfgcn, segments):
    actual = explainer(mfgcn, segments, "--json").json
    labels = pa.concat_tables(segments.iter_tables("test"))["label"].to_pylist()
    assert actual["sample"]["row"] == [label != "normal" for label in labels].index(True) > 0
    row = get_row(segments, actual["sample"]["row"])
    predictions = tidetune.load(mfgcn).predict(row)
    seconds = np.array(actual["seconds"])
    for task, warning in actual["warnings"].items():
        np.testing.assert_allclose(warning["probabilities"], predictions[f"probability_{task}"])
        assert warning["alarms"] == find_intervals(seconds, predictions[f"alarm_{task}"].to_numpy())
        assert warning["abnormal"] == find_intervals(
            seconds, predictions[f"label_{task}"].to_numpy()
        )
    assert actual["warnings"][actual["sample"]["label"]]["abnormal"]
    own_ship, *neighbors = actual["tracks"]
    assert len(neighbors) == len(row["traffic_counts"][0])
    assert own_ship["along"][-1] > 300 and own_ship["across"][-1] == 0


@pytest.mark.parametrize("sensor", ["ais", "water"])
def test_absent_mfgcn_sensor_equals_disabled_sensor(explainer, mfgcn, segments, tmp_path, sensor):
    row = get_row(segments, 0).drop_columns(["label", "margins", "waits"])
    empty_columns = {
        name: pa.array([[]], row[name].type) for name in (f"{sensor}_ms", f"{sensor}_values")
    }
    pq.write_table(set_columns(row, **empty_columns), tmp_path / "new.parquet")
    absent = explainer(mfgcn, tmp_path / "new.parquet", "--json").json
    assert (absent["sensors"][sensor], absent["readings"][sensor]) == ("absent", [])
    disabled = explainer(mfgcn, segments, "--row", 0, "--without", sensor, "--json").json
    baseline = explainer(mfgcn, segments, "--row", 0, "--json").json
    for task, warning in absent["warnings"].items():
        assert warning["abnormal"] is None
        expected = warning["probabilities"]
        assert disabled["warnings"][task]["probabilities"] == expected
        assert baseline["warnings"][task]["without"][sensor] == expected
        assert baseline["warnings"][task]["probabilities"] != expected


def test_maft_page_renders_values_and_escapes_names(explainer, maft, scenes, browser, tmp_path):
    classes = [MARKUP, "fishing", "moored"]
    info = scenes.info | {"classes": classes, "ais_features": [f"{MARKUP}{n}" for n in range(12)]}

    def inject_markup(rows):
        groups = [MARKUP + name for name in rows["group"].to_pylist()]
        return set_columns(rows, label=[MARKUP] * len(rows), group=groups)

    data = rewrite_dataset(scenes, tmp_path / "data", inject_markup, info)
    model = rebuild_export(maft, tmp_path / "model", info)
    assert f"label {MARKUP}" in explainer(model, data).out
    actual = explainer(model, data, "--without", "sar", "--json").json
    with open_page(browser, tmp_path / "page.html") as page:
        assert f"group {MARKUP}scene" in page.inner_text("header")
        assert f"{MARKUP} label" in page.inner_text("#classes")
        assert f"{MARKUP}11" in page.inner_text("#inputs")
        assert page.evaluate("[...document.images].map((image) => image.naturalWidth)") == [32] * 3
        assert "switched off" in page.inner_text("figure.sar")
        for layer in (1, 0):
            cells = page.locator("#attention td[style]:visible").all_inner_texts()
            assert cells == [
                f"{item:.2f}" for item in np.ravel(actual["attention"]["layers"][layer])
            ]
            page.select_option("#attention select", index=0)
        probability = actual["without"]["ais"]["probability"]
        assert f"{probability:.1%}" in page.inner_text(
            "#sensors tr:has-text('AIS') td:nth-of-type(2)"
        )


def test_mfgcn_page_plots_warnings_and_escapes_names(explainer, mfgcn, segments, browser, tmp_path):
    row = set_columns(get_row(segments, segments.count_rows("test") - 1), vessel=[MARKUP])
    pq.write_table(row, tmp_path / "new.parquet")
    actual = explainer(mfgcn, tmp_path / "new.parquet", "--vessel", MARKUP, "--json").json
    with open_page(browser, tmp_path / "page.html") as page:
        assert f"vessel {MARKUP}" in page.inner_text("header")
        tracks, *warnings, _ = page.evaluate(
            """[...document.querySelectorAll(".chart")].map((chart) =>
                Object.fromEntries(chart.data.map((trace) => [trace.name, trace])))"""
        )
    assert tracks["own ship"]["x"] == actual["tracks"][0]["along"]
    assert 0 < len(tracks["warning due"]["x"]) < len(tracks["own ship"]["x"])
    for traces, warning in zip(warnings, actual["warnings"].values(), strict=True):
        assert traces["probability"]["y"][:-2] == warning["probabilities"]
        assert traces["threshold"]["y"] == [warning["threshold"]] * 2
        assert traces["warning due"]["x"][::5] == [start for start, _ in warning["abnormal"]]
