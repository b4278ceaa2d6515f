"""The messages between the supervisor and its children."""

from msgspec import Struct

from ..engine.protocol import EngineStatus
from ..serving.ipc.messages import Fingerprint
from ..serving.metrics import Counts
from ..serving.reloading import ReloadStatus


class Control(Struct, tag=True):
    """Each message is tagged with the name of its class."""


class Loaded(Control):
    """The loader has found the models, and chosen a device for each engine."""

    specs: list[str]
    devices: list[int | None]


class Serve(Control):
    """The supervisor tells an HTTP process to give new requests to this generation of models."""

    generation: int
    settings: str
    specs: list[str]


class Released(Control):
    """An HTTP process has answered its last request with this generation."""

    generation: int


class Reloads(Control):
    status: ReloadStatus


class Build(Control):
    """The supervisor tells an engine's process which models to start, and where."""

    specs: list[str]
    device_id: int | None
    leave_out: list[dict[str, str]]


class Failed(Control):
    code: str
    message: str


class Heartbeat(Control):
    """A child shows that it is alive, and hands over what it has counted since the last time."""

    counts: Counts
    statuses: list[EngineStatus] = []
    asked: bool = False


class Trying(Control):
    """An engine names the image that it is about to run alone, or None once it has survived that."""

    suspect: Fingerprint | None


class State(Control):
    engines: dict[int, list[EngineStatus]]
    """Each engine has a status for each model, or none while it starts. One that is not coming back is left out."""
    poisons: list[Fingerprint]
    """These images have crashed an engine."""
    generation: int


class Hello(Control):
    """An HTTP process asks to be brought up to date, and hears it back when it is."""


class Collect(Control):
    """An HTTP process asks the supervisor for `Totals`, or the supervisor asks a child for a `Heartbeat`."""


class Totals(Control):
    counts: Counts


class Drain(Control):
    """The supervisor tells an HTTP process to accept no more, and hears this back when the rest is answered."""


Message = (
    Loaded | Serve | Released | Reloads | Build | Failed | Heartbeat | Trying | State | Hello | Collect | Totals | Drain
)
