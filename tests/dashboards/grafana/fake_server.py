"""A fake Grafana HTTP API on loopback. Its data sources connect to a real PostgreSQL server."""

import json
import threading
from datetime import datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

import psycopg

from tests.dashboards.grafana.viewer import connect_as_reader, make_query_runner

TOKEN = "glsa_fake_token"


class FakeGrafana(HTTPServer):
    def __init__(self, root=""):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.url = root, f"http://127.0.0.1:{self.server_port}{root}"
        self.requests, self.folders, self.datasources, self.dashboards = [], {}, {}, {}
        self.fixed_response = None
        """If set, the (status, body) to return for every request."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def get_response(self, method, path, body, authorization):
        if self.fixed_response:
            return self.fixed_response
        if not path.startswith(f"{self.root}/api/"):
            return 404, "<html>No such message</html>"
        path = path.removeprefix(self.root)
        self.requests.append((method, path, body))
        if path == "/api/health":
            return 200, {"database": "ok"}
        if authorization != f"Bearer {TOKEN}":
            return 401, {"message": "Invalid API key"}
        try:
            return self._route_request(method, path.split("/")[2:], body)
        except KeyError:
            return 404, {"message": "not found"}
        except psycopg.Error as error:
            return 400, {"message": str(error)}

    def _route_request(self, method, parts, body):
        match method, *parts:
            case "POST", "folders" | "datasources" as kind:
                if body["uid"] in getattr(self, kind):
                    return 409, {"message": "already exists"}
                getattr(self, kind)[body["uid"]] = body
            case "POST", "dashboards", "db":
                uid = body["dashboard"]["uid"]
                if uid in self.dashboards and not body.get("overwrite"):
                    return 412, {"message": "version-mismatch"}
                self.dashboards[uid] = body | {"folder": self.folders[body["folderUid"]]}
            case "POST", "ds", "query":
                return 200, {
                    "results": {q["refId"]: self._run_query(q, body) for q in body["queries"]}
                }
            case "PUT", "datasources", "uid", uid:
                self.datasources[uid].update(body)
            case "GET", "datasources", "uid", uid, "health":
                self._open_connection(uid).close()
            case "GET", "folders" | "datasources" | "dashboards" as kind, *_, uid:
                return 200, getattr(self, kind)[uid] | {"secureJsonData": None}
            case "DELETE", kind, *_, uid:
                del getattr(self, kind)[uid]
            case _:
                raise KeyError(parts)
        return 200, {}

    def _open_connection(self, uid):
        datasource = self.datasources[uid]
        url = f"postgresql://{datasource['url']}/{datasource['jsonData']['database']}"
        return connect_as_reader(url, datasource["user"], datasource["secureJsonData"]["password"])

    def _run_query(self, query, request):
        with self._open_connection(query["datasource"]["uid"]) as connection:
            time_range = int(request["from"]) / 1000, int(request["to"]) / 1000
            rows = make_query_runner(connection, *time_range)(query["rawSql"])
        fields = [{"name": name} for name in (rows[0] if rows else ())]
        values = list(zip(*(row.values() for row in rows), strict=True))
        return {"frames": [{"schema": {"fields": fields}, "data": {"values": values}}]}


class _Handler(BaseHTTPRequestHandler):
    def send_api_response(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.loads(content) if content else None
        status, response = self.server.get_response(
            self.command, self.path, body, self.headers.get("Authorization")
        )
        text = (
            response
            if isinstance(response, str)
            else json.dumps(response, default=datetime.isoformat)
        )
        self.send_response(status)
        if status == 301:
            self.send_header("Location", self.path)
        self.end_headers()
        self.wfile.write(text.encode())

    do_GET = do_POST = do_PUT = do_DELETE = send_api_response

    def log_message(self, *_):
        pass
