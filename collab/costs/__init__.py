"""Units, links, bandwidth conventions and cost formulas. Needs only the standard library."""

from collab.costs.bandwidth import algorithm_bandwidth, bus_bandwidth
from collab.costs.formulas import Cost, cost
from collab.costs.links import Link
from collab.costs.units import (
    format_bandwidth,
    format_bytes,
    format_seconds,
    parse_bandwidth,
    parse_bytes,
    parse_seconds,
)

__all__ = [
    "Cost",
    "Link",
    "algorithm_bandwidth",
    "bus_bandwidth",
    "cost",
    "format_bandwidth",
    "format_bytes",
    "format_seconds",
    "parse_bandwidth",
    "parse_bytes",
    "parse_seconds",
]
