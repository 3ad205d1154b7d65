"""/docs in a browser that can reach no other host, behind a proxy that adds a path prefix."""

import json
import shutil
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.clients.test_generators import CALLERS, TOOLS
from tests.support.server import running_server, write_pipelines

pytestmark = pytest.mark.clients
PREFIX = "/team/quantwire"


@contextmanager
def behind_a_prefix(server):
    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith(f"{PREFIX}/"):
                return self.send_error(404)
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            reply = server.http.request(
                self.command, self.path.removeprefix(PREFIX), headers=dict(self.headers), content=body
            )
            self.send_response(reply.status_code)
            self.send_header("Content-Type", reply.headers["Content-Type"])
            self.end_headers()
            return self.wfile.write(reply.content)

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_port}{PREFIX}"
        proxy.shutdown()


def test_the_page_makes_calls(tmp_path):
    (tmp_path / "node_modules").symlink_to(TOOLS / "node_modules")
    with (
        running_server("--api-key", "key", "--pipelines", write_pipelines(tmp_path)) as server,
        behind_a_prefix(server) as url,
    ):
        script = shutil.copy(CALLERS / "browse.mjs", tmp_path)
        seen = json.loads(
            subprocess.check_output(["node", script, f"{url}/docs", shutil.which("chromium"), TOOLS / "docs.png"])
        )
    pipeline, scale = seen["replies"]
    assert pipeline["y"]["shape"] == [1, 384] and scale["y"]["values"] == [[5, 7, 9]]
    assert [each for each in seen["asked"] if not each.startswith((f"{url}/", "data:"))] == []
