"""Heartbeats from workers and stop requests to them. They use Ray's key-value store, because an
actor cannot receive calls during an epoch."""

import json
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple, dataclass

from tidetune.cluster.runtime import ray_internals
from tidetune.core.messages import Heartbeat
from tidetune.core.utils.liveness import format_location, get_progress_count, get_run_thread

HEARTBEAT_INTERVAL_SECONDS = 0.5


@dataclass(frozen=True)
class HeartbeatChannel:
    session_id: str

    def read_heartbeat(self, actor_id: str) -> Heartbeat:
        value = ray_internals.get_value(self._get_key(actor_id))
        return Heartbeat(*json.loads(value)) if value else Heartbeat(0, "")

    def request_stop(self) -> None:
        ray_internals.put_value(self._get_key("stop"), b"1")

    def close(self) -> None:
        ray_internals.delete_values(self._get_key(""))

    def start_heartbeats(self, actor_id: str, on_stop: Callable[[], None]) -> None:
        """Report on the calling thread until the process exits."""
        thread_id = threading.get_ident()

        def send_heartbeats() -> None:
            while True:
                location = format_location(sys._current_frames().get(get_run_thread() or thread_id))
                value = json.dumps(astuple(Heartbeat(get_progress_count(), location)))
                with suppress(Exception):  # if this thread ended, a healthy run would time out
                    ray_internals.put_value(self._get_key(actor_id), value.encode())
                    if ray_internals.get_value(self._get_key("stop")):
                        on_stop()
                time.sleep(HEARTBEAT_INTERVAL_SECONDS)

        threading.Thread(target=send_heartbeats, name="heartbeats", daemon=True).start()

    def _get_key(self, name: str) -> str:
        return f"tidetune/{self.session_id}/{name}"
