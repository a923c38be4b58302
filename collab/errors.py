"""The exceptions and warnings that collab raises."""


class CollectiveError(RuntimeError):
    """A call could not be completed together with the other ranks."""

    # Set where the fault lies elsewhere: what happened there, and the call this rank was in.
    root_cause: str | None = None
    waiting: str | None = None


class MismatchError(CollectiveError):
    """Ranks met in one call but disagreed about what it is."""


class PeerError(CollectiveError):
    """A rank that this call needs has raised, finished or given up."""


class DeadlockError(CollectiveError):
    """Ranks are waiting for each other in a cycle."""


class CollectiveTimeout(CollectiveError, TimeoutError):
    """A call did not finish in the time it was given."""


class ClusterError(RuntimeError):
    """The cluster could not be started, or can no longer be used as it is."""

    def _render_traceback_(self) -> list[str]:
        return f"{type(self).__name__}: {self}".splitlines()


class RankError(RuntimeError):
    """Code that was sent to the ranks failed there.

    `ranks` are the ranks where the first cause arose, and `cause` is that exception if it
    could be carried to the notebook.
    """

    def __init__(
        self, message: str, ranks: tuple[int, ...] = (), cause: BaseException | None = None
    ) -> None:
        super().__init__(message)
        self.ranks = ranks
        self.cause = cause

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of the notebook's own stack, which explains nothing.
        return f"{type(self).__name__}: {self}".splitlines()


class ClusterLost(RankError, ClusterError):
    """An engine has died or is stuck beyond rescue. `cluster.restart()` brings new ones."""


class LinkWarning(UserWarning):
    """The machine could not keep up with an emulated link."""
