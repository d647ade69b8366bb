"""The HTTP server of `tidetune ui`: loopback only, and GET only."""

import re
import sys
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any
from urllib.parse import parse_qs

from tidetune.core.errors import InputError, StorageError
from tidetune.dashboards.ui.routes import Resource, build_error_page, get_error_status, resolve_path
from tidetune.storage.record.repository import RecordRepository

_LOOPBACK_ADDRESS = "127.0.0.1"
# A web page can point its own domain at 127.0.0.1 (DNS rebinding), but it cannot change the Host
# header. Any port is accepted, because an SSH tunnel may forward from another one.
_LOOPBACK_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)
_COMMON_HEADERS = {
    "Allow": "GET",
    "Cache-Control": "no-cache",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class UiServer(ThreadingTCPServer):
    """Unlike `http.server.HTTPServer`, this makes no DNS query when it binds."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, repository: RecordRepository, port: int) -> None:
        """`port` 0 binds a free port."""
        self.repository = repository
        try:
            super().__init__((_LOOPBACK_ADDRESS, port), _RequestHandler)
        except OSError as error:
            raise InputError(
                f"Cannot listen on {_LOOPBACK_ADDRESS}:{port}: {error.strerror}. "
                "Choose another port with --port, or any free one with --port 0."
            ) from None

    @property
    def url(self) -> str:
        return f"http://{_LOOPBACK_ADDRESS}:{self.server_address[1]}/"

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # the browser left the page
            super().handle_error(request, client_address)


class _RequestHandler(BaseHTTPRequestHandler):
    server: UiServer
    timeout = 30

    def do_GET(self) -> None:
        if not _LOOPBACK_HOST.fullmatch(self.headers.get("Host", "")):
            message = f"The Host header must be localhost or {_LOOPBACK_ADDRESS}."
            self._send_resource(build_error_page(HTTPStatus.FORBIDDEN, message))
            return
        path, _, query = self.path.partition("?")
        try:
            self._send_resource(resolve_path(self.server.repository, path, parse_qs(query)))
        except (InputError, StorageError) as error:
            self._send_resource(build_error_page(get_error_status(error), str(error)))

    def _reject_method(self) -> None:
        message = f"This server is read-only, and does not accept {self.command}."
        self._send_resource(build_error_page(HTTPStatus.METHOD_NOT_ALLOWED, message))

    do_DELETE = do_HEAD = do_OPTIONS = do_PATCH = do_POST = do_PUT = _reject_method

    def _send_resource(self, resource: Resource) -> None:
        etag = f'"{resource.version}"'
        is_unchanged = resource.status.is_success and self.headers.get("If-None-Match") == etag
        content = b"" if is_unchanged else resource.render().encode(errors="backslashreplace")
        self.send_response(HTTPStatus.NOT_MODIFIED if is_unchanged else resource.status)
        headers = _COMMON_HEADERS | ({"ETag": etag} if resource.version else {})
        if not is_unchanged:
            headers["Content-Type"] = f"{resource.content_type}; charset=utf-8"
            headers["Content-Length"] = str(len(content))
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, since every open page polls."""
