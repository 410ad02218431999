"""Writing a function and its weights as an ONNX model."""

from stillframe.onnx_export.exporting import export_onnx

__all__ = ["export_onnx"]
