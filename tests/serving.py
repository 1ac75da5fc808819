"""A real server on a loopback port, with its engine in reach."""

import json
import socket
import threading
import urllib.error
import urllib.request
from contextlib import contextmanager

import openai
import uvicorn
from helpers import wait_until

from treadle.engine.options import EngineOptions
from treadle.frontend import load
from treadle.server.app import create_app


class Server:
    def __init__(self, app, engine, port):
        self.app = app
        self.engine = engine
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def chat(self, content, **options):
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        options = {"temperature": 0, "max_tokens": 24} | options
        return self.client.chat.completions.create(model="test", messages=messages, **options)

    def complete(self, prompt, **options):
        options = {"temperature": 0} | options
        return self.client.completions.create(model="test", prompt=prompt, **options)

    def fetch(self, path, body=None):
        """The status and the raw reply."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        try:
            with urllib.request.urlopen(self.url + path, data, timeout=60) as reply:
                return reply.status, reply.read()
        except urllib.error.HTTPError as error:
            return error.code, error.read()

    def num_unread_messages(self):
        return self.app.state.engine.thread._inbox.qsize()

    def open_completion(self, **body):
        """Sends a request and returns its socket, for the test to read or to drop."""
        data = json.dumps(body).encode()
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(data)}\r\n\r\n"
        connection.sendall(head.encode() + data)
        return connection


@contextmanager
def serve(model, **options):
    frontend, engine = load(str(model), EngineOptions(**options))
    app = create_app(frontend, engine, ["test"])
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        wait_until(lambda: server.started)
        try:
            yield Server(app, engine, listener.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join(30)
