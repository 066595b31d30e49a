"""Servers on loopback: a proxy that adds delay and faults, and the base of the tests' mocks."""

import http.client
import socket
import threading
import time
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Asked(NamedTuple):
    method: str
    target: str
    headers: object


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def handle(self):
        with suppress(OSError):  # a client may hang up at any time
            super().handle()

    def do_GET(self):
        server, asked = self.server, Asked(self.command, self.path, self.headers)
        with server.lock:
            server.asked.append(asked)
            server.open += 1
            server.deepest = max(server.deepest, server.open)
            fault = server.fault(asked)
        try:
            time.sleep(server.delay)
            self._answer(server, asked, fault)
        finally:
            with server.lock:
                server.open -= 1

    do_HEAD = do_GET

    def _answer(self, server, asked, fault):
        if fault == "silence":
            return self._hang()
        status, headers, body = fault if isinstance(fault, tuple) else server.answer(asked)
        self.send_response_only(status)
        if chunked := headers.get("Transfer-Encoding") == "chunked":
            body = b"%x\r\n%s\r\n" % (len(body), body) * bool(body) + b"0\r\n\r\n"
        for name, value in (headers if chunked else {"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if asked.method == "GET":
            body = body[: len(body) // 2] if fault in ("cut", "stall") else body
            with server.lock:
                server.sent += len(body)
            self.wfile.write(body)
        self.close_connection |= fault == "cut"
        return self._hang() if fault == "stall" else None

    def _hang(self):
        self.close_connection = True
        self.connection.recv(1)

    def log_message(self, *_):
        pass


class Loopback(ThreadingHTTPServer):
    """`fault(asked)` may give a whole answer, "cut", "stall" (within the body) or "silence"."""

    request_queue_size = 1024

    def __init__(self, answer=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.lock, self._sockets = f"http://127.0.0.1:{self.server_port}", threading.Lock(), []
        self.answer, self.delay, self.fault, self.open = answer, 0, lambda asked: None, 0
        self.reset()

    def reset(self):
        self.asked, self.sent, self.deepest = [], 0, 0

    def server_bind(self):
        self.socket.bind(self.server_address)
        self.server_address = self.server_name, self.server_port = self.socket.getsockname()

    def verify_request(self, request, _):
        self._sockets.append(request)
        return True

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        for connection in self._sockets:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.server_close()


def proxy_to(port):
    """The Host header is passed on, so that signatures hold."""

    def answer(asked):
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as upstream:
            upstream.request(asked.method, asked.target, headers=dict(asked.headers))
            reply = upstream.getresponse()
            headers = {name: value for name, value in reply.getheaders() if name != "Transfer-Encoding"}
            return reply.status, headers, reply.read()

    return Loopback(answer)


def refusal(status, code):
    return status, {}, f"<Error><Code>{code}</Code></Error>".encode()
