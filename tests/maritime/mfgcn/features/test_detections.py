"""A camera on the Yangtze at Wuhan, with boxes and ids labeled by the authors of FVessel."""

from pathlib import Path

import numpy as np
import pytest
from torch import tensor
from torchvision.ops import box_iou

from tidetune.maritime.ais import read_ais
from tidetune.maritime.io.diagnostics import Diagnostics
from tidetune.maritime.mfgcn.data.tracks import Timeline, clean_tracks
from tidetune.maritime.mfgcn.features.detections import predict_nearby_ships
from tidetune.maritime.sensors.boxes import read_boxes
from tidetune.maritime.sensors.camera import Camera
from tidetune.maritime.sensors.matching import match_boxes
from tidetune.maritime.sensors.video import Detector, sample_frames
from tidetune.maritime.sensors.waterway.projection import LocalProjection
from tidetune.maritime.sensors.waterway.site import Feature

START, SIZE = 1_654_315_512, {"image_width": 2560, "image_height": 1440}


@pytest.fixture(scope="module")
def clip(shared_data):
    return shared_data / "ais_video" / "clip-01"


@pytest.fixture(scope="module")
def boxes(clip):
    return read_boxes(clip / "gt" / "clip-01_gt_fusion.txt", Diagnostics())


def test_boxes_match_ground_truth_tracks(clip, boxes):
    lon, lat, *values = map(float, (clip / "camera_para.txt").read_text().strip("[]\n").split(","))
    calibration = dict(
        zip(("bearing", "tilt", "height", "fov", "", "fx", "fy", "cx", "cy"), values, strict=True)
    )
    station = Feature(
        "camera", "Wuhan", Path(), "Point", [np.array([[lon, lat]])], calibration | SIZE
    )
    camera = Camera.from_feature(station, LocalProjection(lat, lon))
    tracks, names, _ = clean_tracks(read_ais(clip / "ais").positions, (lat, lon))
    matched = []
    for second, frame_boxes in boxes.items():
        expected = predict_nearby_ships(Timeline(tracks), camera.position, 2500, START + second)
        assert len(expected.vessel) > 5
        matched += [
            names[expected.vessel[detection.ship_index]]
            for detection in match_boxes(frame_boxes, camera, 0, expected)
            if detection.ship_index >= 0
        ]
    expected_ids = np.loadtxt(clip / "gt" / "clip-01_gt_fusion.txt", str, delimiter=",", usecols=1)
    assert matched == expected_ids.tolist() and len(expected_ids) == 218


@pytest.mark.slow
def test_default_detector_detects_ships_in_real_video(clip, boxes):
    detector, ious = Detector(), []
    for time, image in sample_frames(clip / "result_clip-01.mp4", START, 1, 0.1):
        if (second := round(time - START)) in boxes:
            detections = np.vstack(
                [detector(image) * SIZE["image_width"] / image.width, np.zeros(4)]
            )
            ious += box_iou(tensor(boxes[second]), tensor(detections)).amax(dim=1).tolist()
    print(len(ious), "boxes; overlapped", np.sum(np.array(ious)[:, None] > [0.1, 0.5], axis=0))
    assert np.mean(np.array(ious) > 0.1) > 0.5
