"""An ONNX model behind the KServe v2 protocol, on loopback: `python server.py MODEL`.

It prints its port. `GET /calls` says how many inferences it has run.
"""

import json
import socket
import sys

import numpy as np
import onnxruntime
from aiohttp import web

LENGTH_HEADER = "Inference-Header-Content-Length"


def application(model_path):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(model_path, options, providers=["CPUExecutionProvider"])
    num_calls = 0

    async def infer(request):
        nonlocal num_calls
        body = await request.read()
        length = int(request.headers.get(LENGTH_HEADER, len(body)))
        fields = json.loads(body[:length])
        wanted = fields.get("outputs") or [{"name": output.name} for output in session.get_outputs()]
        try:
            results = session.run([output["name"] for output in wanted], _inputs(fields, body, length))
        except Exception as error:
            return web.json_response({"error": str(error)}, status=400)
        num_calls += 1
        return _reply(request.match_info["name"], fields, wanted, results)

    async def calls(_):
        return web.json_response(num_calls)

    app = web.Application(client_max_size=1 << 26)
    app.add_routes(
        [web.post("/v2/models/{name}/infer", infer), web.post("/v2/models/{name}/versions/1/infer", infer)]
    )
    app.add_routes([web.get("/calls", calls), web.get("/v2/health/ready", calls)])
    return app


def _inputs(fields, body, offset):
    arrays = {}
    for tensor in fields["inputs"]:
        if size := tensor.get("parameters", {}).get("binary_data_size"):
            values = np.frombuffer(body, "<f4", size // 4, offset)
            offset += size
        else:
            values = np.array(tensor["data"], np.float32)
        arrays[tensor["name"]] = values.reshape(tensor["shape"])
    return arrays


def _reply(model_name, fields, wanted, results):
    is_binary_by_default = fields.get("parameters", {}).get("binary_data_output", False)
    outputs, raw = [], b""
    for output, values in zip(wanted, results, strict=True):
        outputs.append({"name": output["name"], "datatype": "FP32", "shape": values.shape})
        if output.get("parameters", {}).get("binary_data", is_binary_by_default):
            outputs[-1]["parameters"] = {"binary_data_size": values.nbytes}
            raw += values.tobytes()
        else:
            outputs[-1]["data"] = values.ravel().tolist()
    echoed = {"id": fields["id"]} if "id" in fields else {}
    text = json.dumps(echoed | {"model_name": model_name, "model_version": "1", "outputs": outputs}).encode()
    if raw:
        return web.Response(body=text + raw, headers={LENGTH_HEADER: str(len(text))})
    return web.Response(body=text, content_type="application/json")


if __name__ == "__main__":
    app = application(sys.argv[1])
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    web.run_app(app, sock=listener, print=None, access_log=None)
