"""Runs the server of `tidetune ui` in a thread, on a free loopback port."""

import threading
from contextlib import contextmanager

from tidetune.dashboards.ui.server import UiServer


@contextmanager
def serve_in_thread(repository):
    """Yield the server's URL."""
    with UiServer(repository, port=0) as server:
        thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02})
        thread.start()
        try:
            yield server.url
        finally:
            server.shutdown()
            thread.join()
