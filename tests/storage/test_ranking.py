from tidetune.core.objectives import get_leaderboard_key
from tidetune.core.rows import SearchRow, TrialRow
from tidetune.storage.record.repository import RecordRepository


def test_sql_ranking_agrees_with_leaderboard_key(tmp_path):
    search = SearchRow("a", "m", {}, {"defaults": {}}, "s", "f1", "max", {"f1": "max"}, ["x"], 6)
    results = [(None, 0.1), (0.5, 0.9), (0.5, 0.2), (-0.3, 0.1), (0.5, 0.2), (0.0, 0.4)]
    rows = [
        TrialRow(number, {}, 1, merit=merit, metrics={"loss": loss})
        for number, (merit, loss) in enumerate(results)
    ]
    repository = RecordRepository(tmp_path)
    repository.create(search, rows)
    expected = [2, 4, 1, 5, 3, 0]
    assert [row.number for row in repository.open("a").get_trials(ranked=True)] == expected
    assert [row.number for row in sorted(rows, key=get_leaderboard_key)] == expected
