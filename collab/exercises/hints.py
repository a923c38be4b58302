"""From what went wrong to what to try."""

import re
from collections.abc import Sequence

from collab.algorithms.limits import TooSlow
from collab.communication.source_lines import is_users
from collab.costs.units import name_ranks
from collab.errors import CollectiveError, DeadlockError, MismatchError, PeerError, RankError
from collab.exercises.trials import BASE, NotAllowed, NotWaitedFor

ONLY_MESSAGES = "Build it from comm.send, comm.recv and comm.sendrecv alone."
UNEVEN = (
    "It works when the array divides evenly among the ranks. Otherwise pieces differ in length, "
    "and some may be empty: comm.xp.array_split cuts any length."
)
WRONG = {
    "allreduce": "Every rank must end with the sum of all ranks' x, in x or as the return value.",
    "broadcast": "Every rank must end with rank 0's x. A rank may pass it on only once it has it.",
    "allgather": "Return an array of shape (n, len(x)) whose row r is rank r's x, your own too.",
    "alltoall": "Return an array whose row r is what rank r had in its row for you, your own too.",
}
OUT_OF_STEP = (
    "puts the ranks out of step",
    "Every rank must make the same calls, with arrays of the same shape and dtype.",
)
_BY_CAUSE = {
    NotAllowed: ("uses a ready-made collective", ONLY_MESSAGES),
    DeadlockError: (
        "deadlocks",
        "A send ends only when it is received, so ranks that all send first, or all receive "
        "first, wait for ever. Use sendrecv, and check that dest and source mirror each other: "
        "if I send to you, you must receive from me in the same step.",
    ),
    MismatchError: (
        "sends a message that does not fit its buffer",
        "The array that receives must have the shape and dtype of the one that is sent. Make it "
        "like the piece that arrives, which need not be the piece that leaves.",
    ),
    PeerError: (
        "leaves a rank waiting",
        "Every send needs one recv on the other rank. Check that all ranks loop equally often, "
        "and that you use the comm which your function is given.",
    ),
    NotWaitedFor: (
        "forgets an async call",
        "Keep each handle, and wait() for it before returning.",
    ),
    SystemExit: ("calls exit", "Return the result instead."),
    TooSlow: ("does not finish", "Look for a loop whose condition never becomes false."),
}


def for_error(error: RankError, only_messages: bool = True) -> tuple[str, str]:
    """What the function does, and a hint."""
    cause = error.cause
    if isinstance(cause, CollectiveError) and not (
        only_messages or isinstance(cause, DeadlockError)
    ):
        return OUT_OF_STEP
    for kind, words in _BY_CAUSE.items():
        if isinstance(cause, kind):
            return words
    if "must be a rank from" in str(cause) or "which is this rank" in str(cause):
        return (
            "names a rank that it cannot talk to",
            "Work out neighbours from comm.size, wrapping round with % comm.size, and skip a "
            "partner that does not exist or is the rank itself.",
        )
    if isinstance(cause, NameError):
        return (
            "raises an error",
            "Use only the function's arguments (comm.xp is NumPy or CuPy), or import inside it.",
        )
    return "raises an error", "The traceback shows the line. print() works on the ranks too."


def learners_part(error: RankError) -> str:
    """The error without the frames of the checker, or of any other library."""
    frames = re.compile(r'^( +)File "(.+)", line .*\n(?:\1 .*\n)*', re.MULTILINE)
    return frames.sub(lambda frame: frame[0] if is_users(frame[2]) else "", str(error))


def for_marked_sum(results: Sequence[Sequence[float]]) -> str | None:
    """Say whose values are missing from a sum, or in it too often. See `trials.BASE`."""
    n = len(results)
    right = sum(BASE**rank for rank in range(n))
    wrong = [
        (rank, index, value)
        for rank, values in enumerate(results)
        for index, value in enumerate(values)
        if value != right
    ]
    if not wrong:
        return "Sums of constant arrays come out right, so pieces are ending up in the wrong place."
    rank, index, value = wrong[0]
    if abs(value * n - right) < 1e-5 * right:
        return "That is the mean. This exercise asks for the sum."
    if not 0 <= value < BASE**n or value != int(value):
        return None
    times = [int(value) // BASE**source % BASE for source in range(n)]
    missing = [source for source in range(n) if not times[source]]
    repeated = [source for source in range(n) if times[source] > 1]
    faults = [f"lacks the value of {name_ranks(missing)}"] if missing else []
    faults += [f"counts {name_ranks(repeated)} more than once"] if repeated else []
    advice = (
        "Once a sum is complete it should be copied, and not added again."
        if repeated
        else "Follow that element from step to step: is it sent, added, and then passed on?"
    )
    return f"On rank {rank}, element {index} {' and '.join(faults)}. {advice}"
