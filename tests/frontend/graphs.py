"""Writing small ONNX models, and asking ONNX Runtime what they compute."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


class Graph:
    """`g("Add", x, 1.0)` adds a node and gives its output's name. Numbers, lists and arrays are weights."""

    def __init__(self, opset=19):
        self.opset, self.rng = opset, np.random.default_rng(0)
        self.nodes, self.weights, self.inputs, self.feeds = [], [], [], {}

    def input(self, array, name=None, dims=None):
        name = name or f"input{len(self.inputs)}"
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, code, dims or array.shape))
        self.feeds[name] = array
        return name

    def random(self, *shape, scale=0.3):
        return self.rng.standard_normal(shape, dtype=np.float32) * scale

    def name_of(self, x):
        if isinstance(x, str):
            return x
        array = np.asarray(x, np.float32 if isinstance(x, float) else None)
        self.weights.append(numpy_helper.from_array(array, f"weight{len(self.weights)}"))
        return self.weights[-1].name

    def __call__(self, op, *inputs, outputs=1, **attributes):
        label = f"/{op}.{len(self.nodes)}"
        names = [f"{label}:{n}" for n in range(outputs)]
        self.nodes.append(helper.make_node(op, [*map(self.name_of, inputs)], names, label, **attributes))
        return names[0] if outputs == 1 else names

    def model(self, *outputs):
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, results, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)

    def expected(self, *outputs):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        model = self.model(*outputs).SerializeToString()
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]).run(None, self.feeds)
