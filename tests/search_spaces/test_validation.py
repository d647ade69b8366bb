import json

import jsonschema
import pytest

from tests.runners import invoke_cli
from tidetune.search_spaces.document import MAX_BYTES, PRESET_DIRECTORY, Document, list_presets

HEADER = "model: maft\nspace:\n"


def run_check(tmp_path, text, *options):
    path = tmp_path / "s.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return invoke_cli("check", path, "--json", "--store", tmp_path / "store", *options)


@pytest.mark.parametrize(
    ("text", "location", "fix"),
    [
        (HEADER + "  layer: 2", "3: space.layer", "Did you mean `layers`?"),
        (HEADER + "  layers: 2\nbudgt: {}", "4: budgt", "Did you mean `budget`?"),
        (
            HEADER + "  layers: 2\nbudget:\n  trails: 3",
            "5: budget.trails",
            "Did you mean `trials`?",
        ),
        (HEADER + "  layers: 2\n  layers: 3", "4: space.layers", "s.yaml:3. Keep one"),
        (HEADER + "  layers: {int: [8, 1]}", "3: space.layers.int", "Write [1, 8]"),
        (HEADER + "  layers: {itn: [1, 8]}", "3: space.layers.itn", "Did you mean `int`?"),
        (HEADER + "  layers: {float: [1, 8]}", "3: space.layers.float", "Use `int`"),
        (HEADER + "  layers: [1, 0]", "3: space.layers[1]", "at least 1"),
        (HEADER + "  layers: [true]", "3: space.layers[0]", "an integer"),
        (HEADER + "  layers: []", "3: space.layers", "at least one value"),
        (HEADER + "  layers: [[1, 2], 3]", "3: space.layers[0]", "an integer"),
        (HEADER + "  lr: {log: [0, 1]}", "3: space.lr.log", "cannot include zero"),
        (HEADER + "  lr: .nan", "3: space.lr", "a number"),
        (HEADER + "  dropout: {float: [0, 1.5]}", "3: space.dropout.float", "below 1"),
        (HEADER + "  dropout: {float: [0,1, 0,5]}", "3: space.dropout.float", "two numbers"),
        (HEADER + "  norm: [pre, psot]", "3: space.norm[1]", "Did you mean `post`?"),
        (HEADER + "  layers: 2\nobjective: {acuracy: max}", "4: objective.acuracy", "`accuracy`?"),
        (HEADER + "  layers: 2\nobjective: {ece: up}", "4: objective.ece", "'max' or 'min'"),
        (HEADER + "  layers: 2\nbudget: {time: soon}", "4: budget.time", "such as 90s"),
        (HEADER + "  layers: 2\nname: ../up", "4: name", "letters, digits"),
        (HEADER + "  heads: [3, 7]", "2: space", "satisfies `width % heads == 0`"),
        (
            HEADER + "  layers: [1]\nconstraints:\n- layers > 4",
            "5: constraints[0]",
            "unsatisfiable",
        ),
        (
            HEADER + "  lr: {log: [0.1, 1]}\nconstraints: [lr > 2]",
            "4: constraints[0]",
            "20,000 draws",
        ),
        (HEADER + "  layers: 2\nconstraints: [layrs > 1]", "4: constraints[0]", "`layers`?"),
        (
            HEADER + "  layers: 2\nconstraints: [layers + 1]",
            "4: constraints[0]",
            "Add a comparison",
        ),
        (HEADER + "  layers: 2\nconstraints: [norm > 1]", "4: constraints[0]", "different types"),
        (HEADER + "  clip: {value: 2, when: norm == 'per'}", "3: space.clip.when", "`pre`?"),
        (
            HEADER + "  layers: [1, 2]\nstart_from: {layers: 3}",
            "4: start_from[0].layers",
            "outside",
        ),
        (HEADER + "  layers: [1, 2]\nstart_from: gone", "4: start_from[0]", "no search named"),
        (HEADER + "  lr: {log: [0.1, 1]}\nsampler: grid", "3: space.lr", "a `step`"),
        (HEADER + "  layers: 2\nbaseline: {heads: 7}", "4: baseline", "the model's rule"),
        (HEADER + "  layers: 2\ngenerate: {group: 7}", "4: generate.group", "`groups`?"),
        (HEADER + "\tlayers: 2", "3: not valid YAML", "spaces, not tabs"),
        (HEADER + "  layers: !!python/name:os.system ''", "3: space.layers", "no tag"),
        ("model: mfat\nspace: {}", "1: model", "Did you mean `maft`?"),
        ("model: no.such:Task\nspace: {}", "1: model", "must be installed"),
        ("model: maft", "1: space", "Add `space:`"),
        ("", "1", "tidetune init"),
        (
            HEADER
            + "  layers: {int: [1, 2], when: heads > 2}\n  heads: {value: 4, when: layers > 1}",
            "4: space.heads.when",
            "circular (heads -> layers -> heads)",
        ),
    ],
)
def test_error_reports_file_line_key_and_fix(tmp_path, text, location, fix):
    message = run_check(tmp_path, text).expect_error()
    assert f"s.yaml:{location}:" in message
    assert fix in message


def test_all_space_errors_are_reported(tmp_path):
    message = run_check(
        tmp_path, HEADER + "  layer: 2\n  lr: {log: [0, 1]}\nobjective: {f: max}"
    ).expect_error()
    assert len(message.splitlines()) == 3


def test_override_error_names_option(tmp_path):
    result = run_check(tmp_path, HEADER + "  layers: 2", "--set", "space.layers={int: [3, 1]}")
    assert "--set space.layers: space.layers.int: the range is reversed" in result.expect_error()


@pytest.mark.parametrize(
    "expression",
    [
        "__import__('os').mkdir('ran')",
        "().__class__",
        "9 ** 9 ** 9 > 1",
        "'a' * 9999999999 == norm",
        "'%9999999999d' % 1 == sensors",
        "[x for x in sensors]",
        "(" * 140 + "1" + ")" * 140,
    ],
)
def test_unsafe_expression_is_rejected(tmp_path, monkeypatch, expression):
    monkeypatch.chdir(tmp_path)
    text = HEADER + f"  layers: 2\nconstraints: [{json.dumps(expression)}]"
    assert "constraints[0]" in run_check(tmp_path, text).expect_error()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("#" * (MAX_BYTES + 1), "64 KiB"),
        ("a: " + "[" * 5000, "12 levels"),
        ("a: &a [*a]", "12 levels"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9)),
            "20,000 values",
        ),
    ],
    ids=["size", "depth", "cycle", "aliases"],
)
def test_size_errors_state_limit(tmp_path, text, limit):
    assert limit in run_check(tmp_path, text).expect_error()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_parse_identically(tmp_path, encoding):
    text = HEADER + "  lr: {log: [1e-5, 3E-3]}  # café\n  norm: [Pre, post]\n"
    assert (
        run_check(tmp_path, text.replace("\n", "\r\n").encode(encoding)).json
        == run_check(tmp_path, text).json
    )


@pytest.mark.parametrize("preset", list_presets())
def test_presets_and_templates_match_schema(tmp_path, preset):
    schema, path = invoke_cli("schema").json, tmp_path / "mine.yaml"
    assert invoke_cli("init", preset, "--out", path).code == 0
    for file in (path, PRESET_DIRECTORY / f"{preset}.yaml"):
        jsonschema.validate(Document.open(file).content, schema)
    assert (
        invoke_cli("check", path, "--json").json["samples"]
        == invoke_cli("check", preset, "--json").json["samples"]
    )
    assert "--overwrite" in invoke_cli("init", preset, "--out", path).expect_error()
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(Document.open(path).content | {"space": {"layer": 2}}, schema)


def test_baseline_uses_defaults_and_shared_params(tmp_path):
    result = run_check(
        tmp_path, HEADER + "  encoders: frozen\n  width: 64\nbaseline: {lr: 0.001}"
    ).json
    expected = {"encoders": "frozen", "width": 320, "layers": 6, "heads": 8, "lr": 0.001}
    assert expected.items() <= result["baseline"].items()


@pytest.mark.parametrize(
    ("entry", "values"),
    [
        ("dropout: {float: [0, 0.35], step: 0.1}", [0.0, 0.1, 0.2, 0.3]),
        ("layers: {int: [1, 8], step: 3}", [1, 4, 7]),
        ("lr: {log: [1e-5, 1e-2], step: 10}", [1e-5, 1e-4, 1e-3, 1e-2]),
        ("batch_size: {log: [16, 128], step: 2}", [16, 32, 64, 128]),
    ],
)
def test_stepped_range_has_no_rounding_error(tmp_path, entry, values):
    result = run_check(tmp_path, f"{HEADER}  {entry}", "--samples", "20").json
    assert sorted({sample[entry.split(":")[0]] for sample in result["samples"]}) == values


def test_key_case_and_quoted_numbers_are_normalized(tmp_path):
    canonical = HEADER + "  lr: {log: [1e-5, 1]}\nobjective: {ece: min}\nbudget: {trials: 3}"
    variant = "Model: MAFT\nspace: {LR: {log: ['1e-5', 1]}}\n"
    variant += "objective: {ECE: Min}\nBudget: {Trials: '3'}"
    assert run_check(tmp_path, variant).json == run_check(tmp_path, canonical).json
    assert "s.yaml:3: space.lr:" in run_check(tmp_path, HEADER + "  LR: -1").expect_error()
