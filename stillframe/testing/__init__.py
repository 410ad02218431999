"""Helpers for testing ops, and code that is compiled with `to_static`."""

from stillframe.testing.backends import BackendConfig, inject_backend_tests
from stillframe.testing.functions import function_tester
from stillframe.testing.parameters import parameterize, product
from stillframe.testing.results import assert_results

__all__ = [
    "BackendConfig",
    "assert_results",
    "function_tester",
    "inject_backend_tests",
    "parameterize",
    "product",
]
