"""Helpers for testing code that is compiled with `to_static`."""

from stillframe.testing.results import assert_results

__all__ = ["assert_results"]
