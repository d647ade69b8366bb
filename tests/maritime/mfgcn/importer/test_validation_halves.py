from tests.maritime.mfgcn.helpers import build_encounters, build_log
from tidetune.maritime.mfgcn.importer.ais_import import write_segments
from tidetune.maritime.mfgcn.statistics import compute_track_digests


def test_duplicate_segments_stay_in_one_half(tmp_path):
    copies = [
        fixes | {"time": fixes["time"] + 86_400 * day}
        for day in range(1, 21)
        for fixes in build_encounters(1)
    ]
    log = build_log(*copies, *build_encounters(20, first=700))
    dataset = write_segments(tmp_path, log)
    rank, confirm = (
        {
            digest
            for shard in dataset.get_shards([part])
            for digest in compute_track_digests(dataset.read_shard(shard), dataset.info)
        }
        for part in ("rank", "confirm")
    )
    assert rank
    assert confirm
    assert rank.isdisjoint(confirm)
