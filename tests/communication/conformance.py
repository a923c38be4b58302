"""What every call must return, worked out from rank and size alone. This runs on the ranks."""

import itertools

import numpy as np

from collab.communication.device import device_of

DTYPES = ("float64", "float32", "float16", "bfloat16", "int64", "int32", "int8", "uint8", "bool")
LAYOUTS = {
    "plain": (5,),
    "empty": (0, 3),
    "0-d": (),
    "strided": (4, 3),
    "fortran": (2, 3),
}


class Case:
    """One kind of array, in calls that are blocking or not."""

    def __init__(self, comm, kind, dtype, layout, async_op, on_gpu=False):
        self.comm, self.kind, self.dtype, self.layout = comm, kind, dtype, layout
        self.async_op, self.on_gpu = async_op, on_gpu
        self.shape = LAYOUTS[layout]
        self.ranks = range(comm.size)

    def values(self, rank, leading=()):
        """Small whole numbers, exact in every dtype, that differ by rank and position."""
        shape = (*leading, *self.shape)
        positions = np.arange(np.prod(shape, dtype=int)).reshape(shape)
        numbers = np.asarray((positions * (rank + 2) + positions // 3 + rank) % 4)
        if self.dtype == "bool":
            return np.asarray(numbers > 0)
        return np.asarray(numbers - (0 if self.dtype == "uint8" else 1), np.float64)

    def array(self, values):
        plain = np.array(values, "float32" if self.dtype == "bfloat16" else self.dtype)
        # Odd ranks get the awkward layout, so that the ranks differ in memory order.
        awkward = self.comm.rank % 2 == self.comm.size % 2 ^ 1
        if self.layout == "strided" and awkward:
            return self._convert(plain.repeat(2, -1))[..., ::2]
        if self.layout == "fortran" and awkward:
            flipped = self._convert(plain.T.copy())
            return flipped.permute(*range(plain.ndim)[::-1]) if self.kind == "torch" else flipped.T
        return self._convert(plain)

    def _convert(self, plain):
        if self.kind == "torch":
            import torch

            device = self.comm.device if self.on_gpu else "cpu"
            return torch.from_numpy(plain).to(device, getattr(torch, self.dtype))
        if self.kind == "cupy":
            import cupy

            return cupy.asarray(plain)
        return plain

    def blank(self, leading=()):
        return self.array(np.zeros((*leading, *self.shape)))

    def call(self, name, *args, **kwargs):
        result = getattr(self.comm, name)(*args, **kwargs, async_op=self.async_op)
        return result.wait() if self.async_op else result

    def expect(self, result, expected, rtol=0.0):
        assert type(result).__module__.startswith(self.kind)
        assert str(result.dtype).removeprefix("torch.") == self.dtype
        assert tuple(result.shape) == np.shape(expected)
        if self.kind == "torch":
            assert device_of(result).is_gpu == self.on_gpu
            result = result.cpu().double().numpy()
        plain = result.get() if self.kind == "cupy" else result
        np.testing.assert_allclose(plain.astype(float), np.asarray(expected, float), rtol=rtol)

    def reductions(self, leading=()):
        everyone = np.stack([self.values(rank, leading) for rank in self.ranks])
        for op in ("sum", "prod", "min", "max"):
            expected = getattr(np, op)(everyone, axis=0)
            yield op, expected.astype(bool) if self.dtype == "bool" else expected, 0.0
        if "float" in self.dtype:
            yield "mean", everyone.mean(axis=0), 1e-2 if "16" in self.dtype else 1e-6

    def allreduce(self):
        mine = self.values(self.comm.rank)
        for op, expected, rtol in self.reductions():
            x = self.array(mine)
            assert self.call("allreduce", x, op) is x
            self.expect(x, expected, rtol)
        x, out = self.array(mine), self.blank()
        assert self.call("allreduce", x, op, out=out) is out
        self.expect(out, expected, rtol)
        self.expect(x, mine)

    def reduce(self):
        mine = self.values(self.comm.rank)
        for root, (op, expected, rtol) in zip(itertools.cycle(self.ranks), self.reductions()):
            x = self.array(mine)
            assert self.call("reduce", x, root, op) is x
            self.expect(x, expected if self.comm.rank == root else mine, rtol)
        x, out = self.array(mine), self.blank()
        self.call("reduce", x, root, op, out=out)
        self.expect(out, expected if self.comm.rank == root else 0 * mine, rtol)
        self.expect(x, mine)

    def reduce_scatter(self):
        rank, leading = self.comm.rank, (self.comm.size,)
        mine = self.values(rank, leading)
        for op, expected, rtol in self.reductions(leading):
            x = self.array(mine)
            self.expect(self.call("reduce_scatter", x, op), expected[rank], rtol)
            self.expect(x, mine)
        out = self.blank()
        assert self.call("reduce_scatter", [self.array(row) for row in mine], op, out=out) is out
        self.expect(out, expected[rank], rtol)

    def rooted(self):
        rank, leading = self.comm.rank, (self.comm.size,)
        for root in self.ranks:
            x = self.array(self.values(rank))
            gathered = self.call("gather", x, root)
            if rank == root:
                self.expect(gathered, [self.values(each) for each in self.ranks])
            else:
                assert gathered is None
            assert self.call("broadcast", x, root) is x
            self.expect(x, self.values(root))
            rows = self.array(self.values(root, leading)) if rank == root else None
            self.expect(self.call("scatter", rows, root), self.values(root, leading)[rank])

    def allgather(self):
        x, expected = self.array(self.values(self.comm.rank)), [*map(self.values, self.ranks)]
        self.expect(self.call("allgather", x), expected)
        out = self.blank((self.comm.size,))
        assert self.call("allgather", x, out=out) is out
        self.expect(out, expected)
        outs = [self.blank() for _ in self.ranks]
        assert self.call("allgather", x, out=outs) is outs
        for got, wanted in zip(outs, expected, strict=True):
            self.expect(got, wanted)

        rank = self.comm.rank
        pieces = self.call("allgatherv", self.array(self.values(rank, (rank * 2 % 3,))))
        for each, piece in zip(self.ranks, pieces, strict=True):
            self.expect(piece, self.values(each, (each * 2 % 3,)))

    def alltoall(self):
        rank, leading = self.comm.rank, (self.comm.size,)
        mine = self.values(rank, leading)
        expected = [self.values(each, leading)[rank] for each in self.ranks]
        self.expect(self.call("alltoall", [self.array(row) for row in mine]), expected)
        x = self.array(mine)
        assert self.call("alltoall", x, out=x) is x
        self.expect(x, expected)

        def part(sender, receiver):
            return self.values(sender + 2 * receiver, ((sender + 2 * receiver + 1) % 3,))

        parts = self.call("alltoallv", [self.array(part(rank, each)) for each in self.ranks])
        for each, got in zip(self.ranks, parts, strict=True):
            self.expect(got, part(each, rank))

    def messages(self):
        rank, size = self.comm.rank, self.comm.size
        x, before = self.array(self.values(rank)), (rank - 1) % size
        assert self.call("sendrecv", x, (rank + 1) % size, out=x, source=before) is x
        self.expect(x, self.values(before))
        if rank > 0:
            assert self.call("recv", x, rank - 1) is x
        if rank < size - 1:
            assert self.call("send", x, rank + 1) is None
        self.expect(x, self.values(size - 1))
        assert self.call("barrier") is None


FAMILIES = ("allreduce", "reduce", "reduce_scatter", "rooted", "allgather", "alltoall", "messages")


def run(comm, kinds, on_gpu=False, dtypes=DTYPES):
    """Every dtype in the plain layout, and every layout in two dtypes. Returns the case count."""
    shapes = [(dtype, "plain") for dtype in dtypes]
    shapes += itertools.product(("float32", "float16"), list(LAYOUTS)[1:])
    cases = 0
    for (i, kind), (j, (dtype, layout)) in itertools.product(enumerate(kinds), enumerate(shapes)):
        if dtype == "bfloat16" and kind != "torch":
            continue
        for async_op in (False, True) if dtype == "bfloat16" else (bool((i + j) % 2),):
            case = Case(comm, kind, dtype, layout, async_op, on_gpu)
            for family in FAMILIES:
                try:
                    getattr(case, family)()
                except AssertionError as error:
                    error.add_note(f"{family}: {kind} {dtype} {layout} async_op={async_op}")
                    raise
            cases += 1
    return cases
