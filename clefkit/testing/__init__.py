"""The conformance checks: does a plugin keep the promises on which clefkit relies?"""

from clefkit.testing.checks import ConformanceError, check_plugin

__all__ = ["ConformanceError", "check_plugin"]
