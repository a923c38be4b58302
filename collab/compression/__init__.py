"""Compressors, and the reducers that take a mean over the ranks with them."""

from collab.compression.allreduce import CompressedAllreduce
from collab.compression.blockwise import Float8, Int8
from collab.compression.check import check_compressor
from collab.compression.compressor import Compressor
from collab.compression.compressors import QSGD, BFloat16, Float16, RandomK, TopK
from collab.compression.onebit import OneBit, onebit_allreduce
from collab.compression.powersgd import PowerSGD
from collab.compression.reducer import ExactMean, Reducer
from collab.compression.registry import METHODS, as_reducer

__all__ = [
    "METHODS",
    "QSGD",
    "BFloat16",
    "CompressedAllreduce",
    "Compressor",
    "ExactMean",
    "Float8",
    "Float16",
    "Int8",
    "OneBit",
    "PowerSGD",
    "RandomK",
    "Reducer",
    "TopK",
    "as_reducer",
    "check_compressor",
    "onebit_allreduce",
]
