from tests.dashboards.browser import PHONE, has_horizontal_overflow, open_page, swipe_up
from tidetune.dashboards.explanation import charts, text, write_explanation


def make_sample(label, changes, importance=None):
    return {
        "model": "maft",
        "sample": {"label": label},
        "prediction": "tug",
        "confidence": 0.75,
        "probabilities": {"tug": 0.75, "cargo": 0.25},
        "sensors": dict.fromkeys(changes, "on"),
        "without": {
            name: {"change": delta, "probability": 0.75 + delta} for name, delta in changes.items()
        },
        "importance": importance,
    }


def make_segment(alarms, abnormal):
    warnings = {"bridge": {"alarms": alarms, "abnormal": abnormal}}
    return {"model": "mfgcn", "sensors": {"ais": "on", "video": "off"}, "warnings": warnings}


def test_remarks_mention_attention_only_if_ablation_disagrees():
    changes = {"sar": 0.1, "ais": -0.5}
    assert text.build_remarks(make_sample("cargo", changes, {"sar": 0.9, "ais": 0.1})) == [
        "Misclassified: the label is cargo, with probability 25.0%.",
        "Removing ais lowers the confidence most, to 25.0%.",
        "Yet sar has the largest share of attention, 90.0%.",
    ]
    assert len(text.build_remarks(make_sample("tug", changes, {"sar": 0.1, "ais": 0.9}))) == 2
    assert text.build_remarks(make_sample(None, {"sar": -0.01, "ais": 0.2})) == [
        "No single sensor's removal lowers the confidence by 5 points."
    ]
    verdicts = [text.is_correct(make_sample(label, {})) for label in ("tug", "cargo", "raft", None)]
    assert verdicts == [True, False, None, None]


def test_alarm_ending_at_event_start_is_not_a_detection():
    explanation = make_segment(alarms=[[0, 20], [110, 130]], abnormal=[[20, 40], [100, 120]])
    assert text.build_remarks(explanation) == [
        "Detected bridge (warning due 100 to 120 s).",
        "Missed bridge (warning due 20 to 40 s).",
        "False alarm for bridge (0 to 20 s).",
        "Disabled sensors: video.",
    ]
    assert (text.format_headline(explanation), text.is_correct(explanation)) == (
        "Alarm for bridge",
        False,
    )
    assert text.is_correct(make_segment([], [])) and text.is_correct(make_segment([], None)) is None


def test_metadata_names_vessel_that_is_also_the_group():
    explanation = {"sample": {"row": 3, "group": "244", "vessel": "244"}}
    assert text.format_metadata(explanation) == ["row 3", "vessel 244"]


def test_mfgcn_page_names_vessel_and_time_and_scrolls_on_phone(browser, tmp_path):
    explanation = make_segment([[0, 20]], [[0, 10]])
    explanation["warnings"]["bridge"] |= {
        "threshold": 0.5,
        "probabilities": [0.9, 0.8, 0.1],
        "without": {"ais": [0.2, 0.2, 0.2]},
    }
    explanation |= {
        "search": "river",
        "trial": 1,
        "sample": {"row": 3, "group": "244690123", "vessel": "244690123"},
        "start": "2026-03-01T23:50:00+00:00",
        "duration": 300,
        "step": 10,
        "horizon": [10, 60],
        "seconds": [0, 10, 20],
        "readings": {"ais": [[0, 300]], "video": []},
        "tracks": [{"seconds": [0, 290], "along": [0, 500], "across": [0, 0]}],
    }
    write_explanation(tmp_path / "page.html", explanation, {})
    with open_page(browser, tmp_path / "page.html", **PHONE) as page:
        subject = "Vessel 244690123, 2026-03-01 23:50:00 to 23:55:00 UTC"
        assert subject in page.inner_text("#summary")
        assert not has_horizontal_overflow(page)
        assert swipe_up(page, "#track-chart") > 50


def test_axis_range_includes_only_nearby_target_ships():
    def make_track(first, last):
        return {"seconds": [0, 290], "along": [first, last], "across": [0, 0]}

    explanation = make_segment([], None) | {"duration": 300}
    explanation["tracks"] = [make_track(0, 500), make_track(2000, 1100), make_track(-9000, -8000)]
    assert charts.build_track_figure(explanation)["layout"]["xaxis"]["range"] == [-100, 1200]
