"""Tensors, eager dispatch and the tape. The same code runs on arrays and on graph nodes."""
