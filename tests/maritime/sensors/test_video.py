import av
import numpy as np
import pytest

from tidetune.core.errors import InputError
from tidetune.maritime.io.diagnostics import Diagnostics
from tidetune.maritime.sensors.boxes import read_boxes
from tidetune.maritime.sensors.video import sample_frames, suppress_nested_boxes


def write_brightening_clip(path):
    with av.open(path, "w") as clip:
        stream = clip.add_stream("mpeg4", rate=10, width=32, height=32, pix_fmt="yuv420p")
        for index in range(50):
            gray = np.full((32, 32, 3), 5 * index, np.uint8)
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(gray, "rgb24")))
        clip.mux(stream.encode())


def test_sampling_yields_last_frame_before_each_step(tmp_path):
    write_brightening_clip(tmp_path / "clip.mp4")
    times, images = zip(*sample_frames(tmp_path / "clip.mp4", 1000.35, 2, 0.1), strict=True)
    assert times == (1001.95, 1003.95)
    assert [np.mean(image) / 5 for image in images] == pytest.approx([16, 36], abs=0.5)
    assert not list(sample_frames(tmp_path / "clip.mp4", 1000.35, 2, 0.01))


def test_rejects_non_video_file(write):
    with pytest.raises(InputError, match=r"clip\.mp4 is not a video"):
        list(sample_frames(write(["frame,id"], "clip.mp4"), 0, 5, 0.1))


def test_rejects_unsupported_codec(tmp_path):
    write_brightening_clip(path := tmp_path / "clip.avi")
    path.write_bytes(path.read_bytes().replace(b"FMP4", b"ZZZZ"))
    with pytest.raises(InputError, match="has a codec that cannot be decoded"):
        list(sample_frames(path, 0, 5, 0.1))


def test_reads_mot_boxes(write):
    lines = ["frame,id,x,y,w,h", "2,7,10,20,30,5,0.9,-1", "1 -1 0 0 4 4", "2,8,1,1,2,2,0,1,1"]
    boxes = read_boxes(write(lines), diagnostics := Diagnostics())
    assert {frame: frame_boxes.tolist() for frame, frame_boxes in boxes.items()} == {
        1: [[0, 0, 4, 4]],
        2: [[10, 20, 40, 25]],
    }
    assert diagnostics.dropped.total() == 1
    with pytest.raises(InputError, match=r"Line 1 of .* is not in MOT format"):
        read_boxes(write(["0 0.5 0.5 0.1 0.1"]), diagnostics)


def test_nested_boxes_are_suppressed():
    boxes = np.array([[0, 0, 100, 20], [5, 2, 30, 22], [90, 0, 150, 20]], float)
    assert suppress_nested_boxes(boxes).tolist() == boxes[[0, 2]].tolist()
