"""Serves embeddings over HTTP, sends itself requests of changing sizes, and compares with eager.

With `--port 8000` it keeps serving:  curl -d '[[5, 17, 9]]' localhost:8000
"""

import argparse
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from torch import nn

WORDS, WIDTH = 1000, 64
model = nn.Sequential(
    nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.LayerNorm(WIDTH)
).eval()
compiled = torch.compile(model, backend="inductor_safe", dynamic=True)


@torch.no_grad()
def embed(run, tokens):
    return run(torch.tensor(tokens)).mean(1).tolist()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        try:
            tokens = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status, answer = 200, embed(compiled, tokens)
        except (IndexError, RuntimeError, TypeError, ValueError) as error:  # eager's own errors
            status, answer = 400, str(error)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


def agrees(port, length):
    tokens = torch.randint(WORDS, (1 + length % 3, length)).tolist()
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/", json.dumps(tokens))
    return json.load(connection.getresponse()) == embed(model, tokens)


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--port", type=int, default=0)
port = parser.parse_args().port

for batch in (1, 2):  # A size of one is compiled apart, so warm up both before serving.
    embed(compiled, [[0] * 5] * batch)
with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
    if port:
        server.serve_forever()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with ThreadPoolExecutor(4) as clients:
        results = list(clients.map(agrees, [server.server_port] * 40, range(2, 42)))
    server.shutdown()
print(f"{sum(results)} of {len(results)} answers have eager's bits")
