"""An OpenAI-compatible server on loopback that follows a script and keeps the requests it gets."""

import json
import re
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Reply:
    text: str = ""
    calls: list = field(
        default_factory=list
    )  # (name, arguments); arguments that are text are sent as they are
    status: int = 200
    headers: dict = field(default_factory=dict)
    after: threading.Event | None = None  # hold the answer until this is set
    cut: bool = False  # end the stream half way
    tokens: tuple[int, int] = (10, 5)
    body: dict | None = None  # the whole response, for other APIs than OpenAI's


def calls(name, arguments, **options):
    return Reply(calls=[(name, arguments)], **options)


def asking(server, *others, provider=None, guild=None, **fields):
    """The spec of a guild whose agent `ask` sends `q` to the server."""
    agent = {"name": "ask", "subscribe": ["in"], "publish": ["out"], "llm": "local/small"}
    agent |= {"prompt": "{{ payload.q }}", "retry_backoff_s": 0} | fields
    providers = {"local": {"base_url": server.url} | (provider or {})}
    return {"entry": "in", "exit": ["out"], "providers": providers, "agents": [agent, *others]} | (
        guild or {}
    )


class ModelServer:
    """Each step of the script is a text, a Reply, or a function from the request to one. The last repeats."""

    def __init__(self, *script):
        self.script = list(script) or [lambda request: f"echo: {request['messages'][-1]['content']}"]
        self.requests = []
        self.headers = []
        self.times = []
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.model = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        for step in self.script:
            if isinstance(step, Reply) and step.after:
                step.after.set()
        self._server.shutdown()
        self._server.server_close()

    @property
    def count(self):
        return len(self.requests)

    def said(self, index=-1, role=None):
        """The texts of one request's messages."""
        return [
            each.get("content") for each in self.requests[index]["messages"] if role in (None, each["role"])
        ]

    def _reply_to(self, request, headers):
        with self._lock:
            number = self.count
            self.headers.append(headers)
            self.times.append(time.time())
            self.requests.append(request)
            step = self.script[min(number, len(self.script) - 1)]
        reply = step(request) if callable(step) else step
        return number, Reply(reply) if isinstance(reply, str) else reply


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        pass  # tests kill clients in mid-request


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        headers = {name.lower(): value for name, value in self.headers.items()} | {"path": self.path}
        number, reply = self.server.model._reply_to(request, headers)
        if reply.after:
            reply.after.wait()
        streams = request.get("stream") and reply.status == 200
        self.send_response(reply.status)
        self.send_header("Content-Type", "text/event-stream" if streams else "application/json")
        for name, value in reply.headers.items():
            self.send_header(name, value)
        self.end_headers()
        head = {"id": f"answer-{number}", "created": 1, "model": request.get("model")}
        if streams:
            self._stream(head, number, reply)
        elif reply.body is not None or reply.status != 200:
            self.wfile.write(
                json.dumps(reply.body or {"error": {"message": reply.text or "scripted"}}).encode()
            )
        else:
            message = {
                "role": "assistant",
                "content": reply.text,
                "tool_calls": _calls(number, reply) or None,
            }
            choice = {"index": 0, "message": message, "finish_reason": _finish(reply)}
            body = head | {"object": "chat.completion", "choices": [choice], "usage": _usage(reply)}
            self.wfile.write(json.dumps(body).encode())

    def _stream(self, head, number, reply):
        def send(delta, finish=None, **more):
            choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
            chunk = head | {"object": "chat.completion.chunk", "choices": choices} | more
            self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

        words = re.findall(r"\s*\S+", reply.text)
        for word in words[: len(words) // 2] if reply.cut else words:
            send({"role": "assistant", "content": word})
        if reply.cut:
            return
        for index, call in enumerate(_calls(number, reply)):
            send({"tool_calls": [call | {"index": index}]})
        send({}, _finish(reply), usage=_usage(reply))
        self.wfile.write(b"data: [DONE]\n\n")


def _calls(number, reply):
    return [
        {
            "id": f"call_{number}_{index}",
            "type": "function",
            "function": {"name": name, "arguments": given if isinstance(given, str) else json.dumps(given)},
        }
        for index, (name, given) in enumerate(reply.calls)
    ]


def _finish(reply):
    return "tool_calls" if reply.calls else "stop"


def _usage(reply):
    return dict(
        zip(("prompt_tokens", "completion_tokens"), reply.tokens, strict=True), total_tokens=sum(reply.tokens)
    )


def by_round(*steps):
    """A step that follows a script by how many tool results the request holds, whichever run it is of."""
    return lambda request: steps[sum(each["role"] == "tool" for each in request["messages"])]
