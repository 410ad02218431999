"""Exports a function, checks the file, and compares onnxruntime's results with the function's."""

import numpy as np
import pytest

import stillframe as sf
from stillframe.onnx_export import export_onnx

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

TOLERANCES = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-12}


def leaves(nest):
    if isinstance(nest, dict | tuple | list):
        items = nest.values() if isinstance(nest, dict) else nest
        return [leaf for item in items for leaf in leaves(item)]
    return [nest.detach().numpy() if isinstance(nest, sf.Tensor) else np.asarray(nest)]


class Exported:
    def __init__(self, folder, function, *examples):
        self.function, self.path = function, folder / "model.onnx"
        export_onnx(function, self.path, *examples)
        onnx.checker.check_model(self.path, full_check=True)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self.session = onnxruntime.InferenceSession(self.path, options, ["CPUExecutionProvider"])

    def __call__(self, *args):
        names = [each.name for each in self.session.get_inputs()]
        return self.session.run(None, dict(zip(names, leaves(args), strict=True)))

    def check(self, *args, atol=None):
        """`atol` is by default the relative tolerance, for sums that cancel."""
        with np.errstate(all="ignore"), sf.no_grad():
            expected = leaves(self.function(*args))
        for at, (got, wanted) in enumerate(zip(self(*args), expected, strict=True)):
            rtol, how = (
                TOLERANCES.get(wanted.dtype.name),
                {"strict": True, "err_msg": f"output {at}"},
            )
            if rtol is None:
                np.testing.assert_array_equal(got, wanted, **how)
            else:
                np.testing.assert_allclose(got, wanted, rtol, rtol if atol is None else atol, **how)

    def op_types(self):
        def within(graph):
            for node in graph.node:
                yield node.op_type
                for attribute in node.attribute:
                    yield from within(attribute.g)

        return set(within(onnx.load(self.path).graph))
