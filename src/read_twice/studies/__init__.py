"""Evaluations, on one runner. They need the extra `studies`."""

from read_twice.studies.in_memory import measure_recall, measure_tool_calls, tool_call_examples

__all__ = ["measure_recall", "measure_tool_calls", "tool_call_examples"]
