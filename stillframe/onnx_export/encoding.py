"""Turns what a Builder holds into the bytes of a model. Only this file needs the onnx package."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from stillframe.ir.sizes import Size
from stillframe.ir.types import ArrayType
from stillframe.onnx_export.builder import Body, Builder, NoForm, Step

OPSET = 18  # the first with bitwise ops
_LIMIT = 2**31 - 1  # of one protobuf message


def encode(b: Builder, name: str, size_names: Mapping[Size, str]) -> bytes:
    needed: set[str] = set()
    _prune(b.body, needed)
    graph = _graph(b.body, name, size_names)
    arrays = {name: array for name, array in b.arrays.items() if name in needed}
    total = graph.ByteSize() + sum(x.nbytes + len(name) + 256 for name, x in arrays.items())
    if total > _LIMIT:
        raise ValueError(
            f"the model takes {total / 2**30:.2f} GiB, and one ONNX file holds at most 2 GiB"
        )
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(
        graph,
        opset_imports=opsets,
        ir_version=helper.find_min_ir_version_for(opsets),
        producer_name="stillframe",
    )
    for label, array in arrays.items():  # one by one, since each message is copied on its way in
        model.graph.initializer.append(numpy_helper.from_array(array, label))
    data: bytes = model.SerializeToString()
    return data


def _prune(body: Body, needed: set[str]) -> None:
    """Keep the steps that lead to an output. That drops checks on data, and what they need."""
    needed.update(body.outputs)
    kept = []
    for step in reversed(body.steps):
        if needed.intersection(step.outputs):
            kept.append(step)
            needed.update(step.inputs)
            for value in step.attrs.values():
                if isinstance(value, Body):
                    _prune(value, needed)
    body.steps = kept[::-1]


def _graph(body: Body, name: str, size_names: Mapping[Size, str]) -> onnx.GraphProto:
    def declare(name: str, type: ArrayType) -> onnx.ValueInfoProto:
        shape = [n if isinstance(n, int) else size_names.get(n) for n in type.shape]
        try:
            element = helper.np_dtype_to_tensor_dtype(type.dtype)
        except (KeyError, ValueError):
            raise NoForm(f"an array of {type.dtype}") from None
        return helper.make_tensor_value_info(name, element, shape)

    def attribute(step: Step, key: str, value: Any) -> Any:
        if isinstance(value, Body):
            return _graph(value, f"{step.outputs[0]}_{key}", size_names)
        return helper.np_dtype_to_tensor_dtype(value) if isinstance(value, np.dtype) else value

    def node(step: Step) -> onnx.NodeProto:
        if isinstance(step.op, NoForm):
            raise NoForm(*step.op.args, step.origin)
        label = step.outputs[0]
        if step.origin:  # runtimes name the node in their errors and profiles
            label += f" at {os.path.basename(step.origin[0])}:{step.origin[1]}"
        attrs = {key: attribute(step, key, value) for key, value in step.attrs.items()}
        return helper.make_node(step.op, step.inputs, step.outputs, label, **attrs)

    nodes = [node(step) for step in body.steps]
    inputs, outputs = ([declare(*x) for x in each.items()] for each in (body.inputs, body.outputs))
    return helper.make_graph(nodes, name, inputs, outputs)
