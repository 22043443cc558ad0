"""An OpenAI-compatible server on loopback with configurable failures."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from memspan import Prompt
from memspan.text.reference_tokenizer import WorldTokenizer
from tests.scripted import PerfectBackbone


def make_completion(text, prompt_tokens=None, finish_reason="stop", **usage):
    token_counts = prompt_tokens and {"prompt_tokens": prompt_tokens, "completion_tokens": 3, **usage}
    return {
        "choices": [{"message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}],
        "usage": token_counts,
    }


def answer_correctly(body):
    text = body["messages"][0]["content"]
    return 200, make_completion(PerfectBackbone().make_reply(Prompt(text)), WorldTokenizer().count(text) + 8)


def is_reader_request(body):
    text = body["messages"][0]["content"]
    return body.get("max_tokens") != 16 and "boathouse padlock" not in text


class FakeServer(ThreadingHTTPServer):
    """`respond(body)` returns (status, response body[, headers]), "disconnect", "hang" or "trickle"."""

    request_queue_size = 128

    def __init__(self, respond=answer_correctly):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.respond = respond
        self.routes = {"/v1/models": {"data": [{"id": "fake"}]}}
        self.requests, self.authorization_headers, self.events = [], set(), []
        self.in_flight = self.max_in_flight = 0
        self.lock, self.shutdown_event = threading.Lock(), threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.spec = f"openai:fake,base_url={self.url}"

    @property
    def reader_requests(self):
        """The requests that ask a sweep's question, without those of the truncation test."""
        return [request for request in self.requests if is_reader_request(request)]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown_event.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Ignores client disconnections, which the tests cause deliberately."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self._serve_route(None)

    def do_POST(self):
        body, server = json.loads(self.rfile.read(int(self.headers["content-length"]))), self.server
        if self.path != "/v1/chat/completions":
            return self._serve_route(body)
        with server.lock:
            server.requests.append(body)
            server.events.append(("start", time.monotonic()))
            server.in_flight += 1
            server.max_in_flight = max(server.max_in_flight, server.in_flight)
        outcome = server.respond(body)
        with server.lock:
            server.in_flight -= 1
            server.events.append(("end", time.monotonic()))
        if outcome == "hang":
            server.shutdown_event.wait(30)
        if outcome == "trickle":
            self._send_spaces()
        self.close_connection = isinstance(outcome, str)
        return None if self.close_connection else self._send_json(*outcome)

    def _send_spaces(self):
        """Sends a valid completion after 5 seconds of keep-alive spaces."""
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        for _ in range(100):
            self.wfile.write(b" ")
            self.server.shutdown_event.wait(0.05)
        self.wfile.write(json.dumps(make_completion("Late.")).encode())

    def _serve_route(self, body):
        response = self.server.routes.get(self.path, (404, {"error": "no such route"}))
        response = response(body) if callable(response) else response
        self._send_json(*(response if isinstance(response, tuple) else (200, response)))

    def _send_json(self, status, response_body, headers=()):
        self.server.authorization_headers.add(self.headers["authorization"])
        payload = response_body if isinstance(response_body, bytes) else json.dumps(response_body).encode()
        self.send_response(status)
        for name, value in {
            "content-type": "application/json",
            "content-length": len(payload),
            **dict(headers),
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(payload)

    def log_message(self, *_):
        pass
