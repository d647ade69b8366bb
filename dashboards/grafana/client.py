"""A client for Grafana's HTTP API that converts failures to actionable errors."""

import os
import re
from typing import Any
from urllib.parse import urlsplit

import requests
from grafana_api.grafana_api import GrafanaAPI, GrafanaException

from tidetune.core.errors import InputError, StorageError, UnavailableError
from tidetune.dashboards.urls import sanitize_url

TIMEOUT_SECONDS = 15

_TOKEN_HINT = (
    "Set GRAFANA_TOKEN to the token of a service account with the Admin role "
    "(in Grafana: Administration, Users and access, Service accounts)."
)


class GrafanaClient:
    def __init__(self, url: str) -> None:
        try:
            self.url = sanitize_url(url)
            parts = urlsplit(self.url)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid:
            # The message omits `url`, which may contain a password.
            raise InputError("Invalid Grafana URL. Use the form http://HOST:3000.")
        token = os.environ.get("GRAFANA_TOKEN", "").strip()
        if not re.fullmatch(r"[!-~]+", token):
            raise InputError(f"The Grafana token is missing or malformed. {_TOKEN_HINT}")
        # grafana_api's high-level methods use numeric data source IDs, which Grafana 13 rejects.
        self._api = GrafanaAPI(
            token,
            host=parts.netloc,
            url_path_prefix=f"{parts.path}/".lstrip("/"),
            protocol=parts.scheme,
            timeout=TIMEOUT_SECONDS,
        )
        self._api.s.max_redirects = 0  # a redirect would turn each POST into a GET

    def get_resource(self, path: str) -> Any:
        """GET `path`, returning None on status 404."""
        return self.send_request("GET", path, ignore_status=404)

    def send_request(
        self, method: str, path: str, body: Any = None, ignore_status: int | None = None
    ) -> Any:
        try:
            return getattr(self._api, method)(path, json=body)
        except GrafanaException as error:
            if error.status_code == ignore_status:
                return None
            raise self._convert_error(error, f"{method} /api{path}") from None
        # grafana_api raises TypeError on a non-JSON error body that contains "message".
        except requests.JSONDecodeError, TypeError:
            raise self._build_response_error() from None
        except requests.TooManyRedirects:
            raise InputError(
                f"{self.url} redirects to another URL. Pass Grafana's final URL, "
                "which may start with https."
            ) from None
        except requests.exceptions.SSLError:
            raise InputError(
                f"TLS connection to {self.url} failed. Check whether the scheme is http or "
                "https, and for a private certificate authority set REQUESTS_CA_BUNDLE."
            ) from None
        except requests.Timeout:
            raise UnavailableError(
                f"Grafana at {self.url} timed out after {TIMEOUT_SECONDS} s. "
                "Check the URL, and that it is running."
            ) from None
        except requests.RequestException:
            raise UnavailableError(
                f"Cannot reach Grafana at {self.url}. Check the URL, and that it is running."
            ) from None

    def _convert_error(self, error: GrafanaException, request: str) -> Exception:
        status = error.status_code
        reason = error.response.get("message") if isinstance(error.response, dict) else None
        if status == 401:
            return InputError(f"Grafana at {self.url} rejected the token. {_TOKEN_HINT}")
        if status == 403:
            return InputError(f"The token cannot {request} at {self.url}. {_TOKEN_HINT}")
        if status >= 500:
            return StorageError(
                f"Grafana at {self.url} failed at {request}: {reason or status}. See its log."
            )
        if reason is None:
            return self._build_response_error()
        return InputError(f"Grafana at {self.url} rejected {request}: {reason}")

    def _build_response_error(self) -> InputError:
        return InputError(
            f"{self.url} returned a non-Grafana response. Pass the URL of Grafana's home page."
        )
