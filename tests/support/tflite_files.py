"""Reads and runs TFLite files without edgekit's own readers and sessions."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

OPERATOR_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
TYPE_NAMES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}


def operators(path):
    """Yield each operator's name, version, input tensors and first output tensor."""
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)
    (graph,) = model.subgraphs
    for operator in graph.operators:
        code = model.operatorCodes[operator.opcodeIndex]
        inputs = [graph.tensors[index] for index in operator.inputs]
        yield OPERATOR_NAMES[code.builtinCode], code.version, inputs, graph.tensors[operator.outputs[0]]


def _in_file_layout(x):
    return x.transpose(0, 2, 3, 1) if x.ndim == 4 else x


def _in_own_layout(y):
    return y.transpose(0, 3, 1, 2) if y.ndim == 4 else y


def run_without_xnnpack(path, x):
    runtime = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)
    runtime.allocate_tensors()
    runtime.set_tensor(runtime.get_input_details()[0]["index"], _in_file_layout(x))
    runtime.invoke()
    return _in_own_layout(runtime.get_tensor(runtime.get_output_details()[0]["index"]))


def run_in_micro(path, x):
    micro = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    runtime = micro.Interpreter.from_file(str(path), arena_size=2**22)
    runtime.set_input(np.ascontiguousarray(_in_file_layout(x)), 0)
    runtime.invoke()
    return _in_own_layout(runtime.get_output(0))
