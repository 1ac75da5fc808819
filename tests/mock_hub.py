"""Serves a model as the Hugging Face hub does, on loopback."""

import hashlib
import json
import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from helpers import run_python


class MockHub(ThreadingHTTPServer):
    """A Hugging Face hub on loopback that has one repository, test/model, and records requests."""

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), MockHubHandler)
        self.home = home  # the client's HF_HOME
        self.commits = {}  # each commit's files, by its hash
        self.main = None  # the hash of the latest commit
        self.listed_revisions = []
        self.requested_files = set()
        self.downloaded_files = set()  # those that were asked for whole
        self.obeys_range = True
        self.after_listing = lambda: None

    def push(self, files):
        """Make a commit of these files, by name, and move the main branch to it."""
        self.main = f"{len(self.commits) + 1:040x}"
        self.commits[self.main] = files

    def client_env(self, offline=False):
        """Return the environment of a process that is to use this hub."""
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        return env | {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(self.home),
            "HF_HUB_CACHE": str(self.home / "hub"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DOWNLOAD_TIMEOUT": "300",
            "HF_HUB_ETAG_TIMEOUT": "300",
            "HF_HUB_OFFLINE": str(int(offline)),
            "no_proxy": "127.0.0.1",
        }

    def run_client(self, model="test/model", offline=False, **options):
        """Load a model from here in a new process, and return its answer's repr or its LoadError.

        It takes a process because the hub client reads its address once, as it is imported.
        """
        env = self.client_env(offline)
        code = f"""
import sys, treadle
sys.path.insert(0, {str(Path(__file__).parent)!r})
from helpers import answer
try:
    print(answer({model!r}, **{options!r}))
except treadle.LoadError as error:
    print(error)"""
        return run_python(code, env=env).strip()


class MockHubHandler(BaseHTTPRequestHandler):
    """Answers the two requests that a download needs: a listing of files, and a file."""

    def do_GET(self):
        hub = self.server
        match urlsplit(self.path).path.split("/")[1:]:
            case "api", "models", "test", "model", "tree", revision:
                hub.listed_revisions.append(revision)
                files = hub.commits[hub.main if revision == "main" else revision]
                listing = [
                    {"type": "file", "path": name, "size": len(data), "oid": "0"}
                    for name, data in files.items()
                ]
                hub.after_listing()
                self.reply(200, json.dumps(listing).encode())
            case "test", "model", "resolve", revision, *parts:
                hub.requested_files.add(name := unquote("/".join(parts)))
                commit = hub.main if revision == "main" else revision
                data = hub.commits[commit].get(name)
                if (span := self.headers["Range"]) and hub.obeys_range:
                    first, last = map(int, span.removeprefix("bytes=").split("-"))
                    self.reply(206, data[first : last + 1], commit)
                    return
                if self.command == "GET" and not span:
                    hub.downloaded_files.add(name)
                self.reply(404 if data is None else 200, data or b"", commit)
            case _:
                self.reply(404, b"")

    do_HEAD = do_GET

    def reply(self, status, body, commit=""):
        """Send a response with the headers that the hub client reads."""
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass
