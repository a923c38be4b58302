"""The ranks as a grid, with a communicator along each axis."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from collab.arguments import integer, require_count
from collab.communication import mesh_drawing

if TYPE_CHECKING:
    from IPython.display import SVG

    from collab.communication.communicator import Communicator


class Mesh:
    """Made by `comm.mesh(dp=2, tp=2)`. `mesh["tp"]` is this rank's communicator along that axis.

    `shape` has the size of each axis, `coordinates` this rank's place on it, and `ranks` the grid.
    """

    def __init__(self, comm: "Communicator", sizes: dict[str, int]) -> None:
        self.comm = comm
        self.shape = _filled_in(sizes, comm.size)
        self.ranks = np.arange(comm.size).reshape(tuple(self.shape.values()))
        place = np.unravel_index(comm.rank, self.ranks.shape)
        self.coordinates = dict(zip(self.shape, map(int, place), strict=True))
        self._world_ranks = comm._group.members
        self._along: dict[tuple[str, ...], Communicator] = {}
        for axis in self.shape:
            self[axis]

    def __iter__(self) -> Iterator[str]:
        return iter(self.shape)

    def __getitem__(self, axes: str | tuple[str, ...]) -> "Communicator":
        """Along one axis, or several as one: all ranks ask for `mesh["dp", "cp"]` together.

        The last one named varies fastest. Along no axis, `mesh[()]`, a rank is by itself.
        """
        axes = axes if isinstance(axes, tuple) else (axes,)
        ordered = [axis for axis in self.shape if axis in axes]
        if len(ordered) != len(axes):
            raise KeyError(
                f"this mesh has the axes {', '.join(self.shape)}: name one or more of them, once "
                f"each, and not {', '.join(map(repr, axes))}"
            )
        if axes not in self._along:
            line = tuple(slice(None) if a in axes else i for a, i in self.coordinates.items())
            members = self.ranks[line].transpose([ordered.index(axis) for axis in axes])
            name = "+".join(axes)
            details = "mesh", name, _in_words(self.shape)
            along = self.comm._part(members.ravel().tolist(), name, details)
            along._group.axis = name
            self._along[axes] = along
        return self._along[axes]

    def draw(self, ranks_per_node: int = 1) -> "SVG":
        """The grid, with a band through each group. `ranks_per_node` shows where the nodes are."""
        from IPython.display import SVG

        count = require_count("ranks_per_node", ranks_per_node)
        nodes = [rank // count for rank in self._world_ranks] if count > 1 else None
        return SVG(mesh_drawing.svg(self.shape, nodes))

    def close(self) -> None:
        """Release the axes' connections. All ranks call this."""
        for along in self._along.values():
            along.close()

    def _repr_svg_(self) -> str | None:
        return mesh_drawing.svg(self.shape) if self.ranks.size <= mesh_drawing.MOST_RANKS else None

    def __repr__(self) -> str:
        # Without this rank's place, so that a notebook shows it once for all ranks.
        return f"<Mesh of {self.ranks.size} ranks: {_in_words(self.shape)}>"


def _in_words(shape: dict[str, int]) -> str:
    return ", ".join(f"{axis}={size}" for axis, size in shape.items())


def _filled_in(sizes: dict[str, int], n: int) -> dict[str, int]:
    """The sizes, with a -1 replaced by what is left of the `n` ranks."""
    if not sizes:
        raise ValueError(f"a mesh needs at least one axis, as in comm.mesh(dp={n})")
    sizes = {axis: integer(axis, size) for axis, size in sizes.items()}
    given = {axis: require_count(axis, size) for axis, size in sizes.items() if size != -1}
    free, product = [axis for axis in sizes if axis not in given], math.prod(given.values())
    if len(free) > 1:
        raise ValueError(f"only one axis can be -1, not {' and '.join(free)}")
    if free and n % product:
        raise ValueError(
            f"{free[0]}=-1 has no whole size: {_in_words(given)} takes {product} ranks at a time, "
            f"and {product} does not divide the {n} ranks"
        )
    if not free and product != n:
        raise ValueError(
            f"a mesh of {_in_words(given)} needs {product} ranks, and there are {n}: the sizes "
            f"must multiply to {n}, and one may be -1 for the rest"
        )
    return {axis: given.get(axis, n // product) for axis in sizes}
