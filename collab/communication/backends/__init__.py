"""A backend moves flat, contiguous buffers through one library, and does nothing else."""

from typing import Protocol

from collab.communication.call.calls import Call, Request
from collab.communication.dtypes import Array


class Backend(Protocol):
    """Any collective can be made of `exchange`. For one that the library has, add a method.

    It has the name of the table's row, and takes `(send, recv, call)`: `send is recv` in place,
    and None for a buffer that this rank does not use. A mean is asked for as a sum. It returns a
    request, or None if the transfer is over or is ordered on the current CUDA stream.
    """

    name: str
    counts_in_32_bits: bool
    votes_carry_payloads: bool

    @staticmethod
    def reduces(collective: str, dtype: str, op: str) -> bool:
        """Whether the library can be trusted with this reduction."""

    def exchange(
        self, sends: dict[int, Array], receives: dict[int, Array], call: Call
    ) -> Request | None:
        """Send a part to each of some other ranks, and receive one from each of some, at once."""

    def close(self, abort: bool = False) -> None:
        """Release the library's resources; with `abort`, despite unfinished transfers."""


def host_library_reduces(dtype: str, op: str) -> bool:
    """What MPI and Gloo all get right.

    They lack half precision, Open MPI saturates small integers where the others wrap, and the
    minimum or maximum of a NaN depends on the order, so it could differ from rank to rank.
    """
    if dtype == "float32" or dtype == "float64":
        return op != "min" and op != "max"
    return dtype in ("int32", "int64")


def nccl_reduces(dtype: str, op: str) -> bool:
    """NCCL's minimum and maximum drop a NaN, and a float16 sum may overflow where its mean fits."""
    if "float" in dtype:
        return op in ("sum", "prod") or (op == "mean" and dtype != "float16")
    return dtype not in ("bool", "int16", "uint16")
