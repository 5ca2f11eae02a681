"""A vector index behind HTTP. `python index_server.py VECTORS.npy` prints its URL."""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import onnxruntime  # noqa: F401  # it crashes if it is first imported after usearch
from usearch.index import Index


def search_over(documents):
    index = Index(ndim=documents.shape[1], metric="cos", dtype="f32")
    index.add(np.arange(len(documents)), documents, threads=1)
    return lambda vector, k: index.search(vector, k, threads=1).keys.tolist()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1  # so that a reply is one write

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        body = json.dumps(self.server.search(np.float32(request["vector"]), request["k"])).encode()
        self.send_response_only(200)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.search = search_over(np.load(sys.argv[1]))
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
