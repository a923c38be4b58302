"""What a communicator shares with its subgroups."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from weakref import WeakSet

from collab.communication.call.options import Blocks
from collab.communication.call.progress import progress
from collab.communication.device import Device
from collab.communication.link.pacing import Pacer
from collab.communication.log import Log

if TYPE_CHECKING:
    from collab.communication.groups import Group


@dataclass(eq=False)
class SharedState:
    rank: int
    device: Device
    shared_gpu: bool
    remedy: str  # for a user whose backends are broken
    job: str = ""  # a random name, the same on all ranks
    log: Log = field(init=False)
    blocks: Blocks = field(default_factory=Blocks)
    groups: "WeakSet[Group]" = field(default_factory=WeakSet)
    bytes_sent: int = 0
    latest_pacer: Pacer | None = None  # of the latest call on an emulated link
    broken: bool = False
    cause: str = "an earlier call was given up while its data was moving"

    def __post_init__(self) -> None:
        self.log = Log(self.device.name)
        if self.device.is_gpu:
            progress.device = self.device

    def break_down(self, cause: str) -> None:
        """Refuse all calls from now on, and end the GPU's kernels that wait for other ranks."""
        self.broken, self.cause = True, cause
        for group in list(self.groups):
            group.close_device_backend()
