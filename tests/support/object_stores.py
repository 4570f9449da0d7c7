"""An S3 server and a stand-in for Google's JSON API, on loopback. Their variables keep clients from looking further."""

import contextlib
import json
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

import httpx
import psutil

from rayllm.serve.launch.ports import free_ports
from tests.support.observers import program
from tests.support.server import ROOT, wait_for


@contextlib.contextmanager
def s3_server(folder):
    """seaweedfs. Gives the variables for its clients."""
    kinds = [f"{part}.port{suffix}" for part in ("master", "volume", "filer", "s3") for suffix in ("", ".grpc")]
    ports = dict(zip(kinds, free_ports(len(kinds)), strict=True))
    identity = {"name": "test", "credentials": [{"accessKey": "key", "secretKey": "secret"}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = [program("weed"), "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += [f"-s3.config={folder}/s3.json", "-master.volumeSizeLimitMB=256", "-master.telemetry=false"]
    command += ["-s3.port.iceberg=0"]
    command += [f"-{kind}={port}" for kind, port in ports.items()]
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"

    def answers():
        assert process.poll() is None, (folder / "log").read_text()[-2000:]
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(endpoint, trust_env=False).status_code

    with (folder / "log").open("w") as log:
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, cwd=folder)
    try:
        wait_for(answers, 90, "seaweedfs")
        yield {
            "AWS_ACCESS_KEY_ID": "key",
            "AWS_SECRET_ACCESS_KEY": "secret",
            "AWS_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
    finally:
        process.kill()
        process.wait()


class _Bucket(BaseHTTPRequestHandler):
    def do_GET(self):
        url, folder = urlsplit(self.path), self.server.folder
        query, name = parse_qs(url.query), unquote(url.path.partition("/o/")[2])
        status, headers = 200, {}
        if url.path.endswith("/o"):
            prefix = query.get("prefix", [""])[0]
            names = (str(each.relative_to(folder)) for each in folder.rglob("*") if each.is_file())
            body = json.dumps({"items": [self._about(each) for each in names if each.startswith(prefix)]}).encode()
        elif not (folder / name).is_file():
            status, body = 404, b"{}"
        elif query.get("alt") == ["media"]:
            print(name, flush=True)
            data = (folder / name).read_bytes()
            first, _, last = self.headers.get("range", "bytes=0-").removeprefix("bytes=").partition("-")
            status, body = 206, data[int(first) : int(last or len(data)) + 1]
            headers = {
                "content-range": f"bytes {first}-{int(first) + len(body) - 1}/{len(data)}",
                "x-goog-generation": 1,
            }
        else:
            body = json.dumps(self._about(name)).encode()
        self.send_response(status)
        for header in (headers | {"content-length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body)

    def _about(self, name):
        size = (self.server.folder / name).stat().st_size
        return {"bucket": "b", "name": name, "size": str(size), "generation": "1", "updated": "2026-01-01T00:00:00Z"}

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def gcs_server(folder):
    """Any bucket holds the files of `folder`. It is a process, because pyarrow makes some calls with the GIL held."""
    log = folder.with_suffix(".log")
    with log.open("w") as output:
        process = subprocess.Popen([sys.executable, "-m", __name__, folder], cwd=ROOT, stdout=output)
    try:
        variables = {"STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{wait_for(log.read_text).strip()}"}
        yield SimpleNamespace(variables=variables, reads=lambda name: log.read_text().split().count(name))
    finally:
        process.kill()
        process.wait()


if __name__ == "__main__":
    with ThreadingHTTPServer(("127.0.0.1", 0), _Bucket) as server:
        server.folder = Path(sys.argv[1])
        print(server.server_port, flush=True)
        server.serve_forever()
