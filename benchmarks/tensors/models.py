"""ONNX models with random weights, and a server for them."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


class Graph:
    """From the input `image` to the outputs `features` and `scores`."""

    def __init__(self):
        self._nodes, self._weights = [], []
        self._random = np.random.default_rng(0)

    def node(self, kind, *inputs, name=None, **attributes):
        name = name or f"node{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def weight(self, *shape):
        values = self._random.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5)
        self._weights.append(numpy_helper.from_array(values, f"weight{len(self._weights)}"))
        return self._weights[-1].name

    def convolve(self, x, channels_in, channels_out, size, stride=1):
        kernel = self.weight(channels_out, channels_in, size, size)
        return self.node("Conv", x, kernel, strides=[stride] * 2, pads=[size // 2] * 4)

    def save(self, path, x, channels, num_classes, side):
        features = self.node("Flatten", self.node("GlobalAveragePool", x), name="features")
        self.node("Gemm", features, self.weight(num_classes, channels), transB=1, name="scores")
        image, *outputs = (
            helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *shape])
            for name, shape in (
                ("image", [3, side, side]),
                ("scores", [num_classes]),
                ("features", [channels]),
            )
        )
        graph = helper.make_graph(self._nodes, "classifier", [image], outputs, self._weights)
        onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), path)
        return path


def small_classifier(path, side):
    graph = Graph()
    return graph.save(path, graph.node("Relu", graph.convolve("image", 3, 8, 3)), 8, 4, side)


def resnet50(path):
    """ResNet-50's layers (He et al., 2015), as they are once batch normalisation is folded away."""
    graph, channels = Graph(), 64
    x = graph.node("Relu", graph.convolve("image", 3, channels, 7, stride=2))
    x = graph.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for width, num_blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(num_blocks):
            stride = 2 if block == 0 and width > 64 else 1
            y = graph.node("Relu", graph.convolve(x, channels, width, 1))
            y = graph.node("Relu", graph.convolve(y, width, width, 3, stride))
            shortcut = x if block else graph.convolve(x, channels, 4 * width, 1, stride)
            x = graph.node("Relu", graph.node("Add", graph.convolve(y, width, 4 * width, 1), shortcut))
            channels = 4 * width
    return graph.save(path, x, channels, 1000, 224)


@contextmanager
def served(model_path):
    """The server's URL."""
    command = [sys.executable, Path(__file__).with_name("server.py"), model_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.terminate()
