"""Units, links, bandwidth conventions and cost formulas. Needs only the standard library."""

from collab.costs.bandwidth import algorithm_bandwidth, bus_bandwidth
from collab.costs.collectives import cost
from collab.costs.links import Link
from collab.costs.units import format_bytes, format_seconds

__all__ = ["Link", "algorithm_bandwidth", "bus_bandwidth", "cost", "format_bytes", "format_seconds"]
