"""Tasks that hang, or that take long, at the point that $FAULT_POINT names."""

import os
import re
import time
from pathlib import Path
from typing import ClassVar

from tests.toys import Blobs


def write_marker(name):
    Path(os.environ["MARKER_DIRECTORY"], name).write_text(str(os.getpid()))


class UnpicklableError(BaseException):
    def __reduce__(self):
        raise TypeError("not picklable")


class HangingBlobs(Blobs):
    settings: ClassVar = Blobs.settings | {
        "mode": {"default": "none", "choices": ["none", "sleep", "gil", "slow"]}
    }

    def decode(self, rows):
        if os.environ.get("FAULT_POINT") == "decode":
            write_marker("decode")
            time.sleep(600)
        if os.environ.get("FAULT_POINT") == "decode-error":
            raise UnpicklableError("mar\udce9e \x1b[2J")
        return super().decode(rows)

    def build(self, settings):
        self.build_count = getattr(self, "build_count", 0) + 1
        write_marker(f"build-{self.build_count}")
        if os.environ.get("FAULT_POINT") == f"build-{self.build_count}":
            time.sleep(600)
        return super().build(settings)

    def loss(self, outputs, batch, settings):
        write_marker(settings["mode"])
        if settings["mode"] == "sleep":
            time.sleep(600)
        elif settings["mode"] == "gil":
            re.fullmatch("(a+)+b", "a" * 64)
        elif settings["mode"] == "slow":
            time.sleep(1)
        return super().loss(outputs, batch, settings)
