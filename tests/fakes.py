"""A GPU for hosts that have none. Its runner computes real answers on the CPU, and fails when a test says so."""

import threading
from dataclasses import dataclass, field

import numpy as np

from onnx_classify.backends import rungs
from onnx_classify.backends.backend import Backend, Runner, Traits
from onnx_classify.backends.cpu.cpu_backend import Cpu
from onnx_classify.errors import ImageError
from onnx_classify.images.decoders.cpu_decoder import CpuDecoder
from onnx_classify.images.decoders.decoder import Decoder, Decoders, Started

OUT_OF_MEMORY = "Failed to allocate memory for requested buffer"


@dataclass
class Device:
    """What a test sets and sees."""

    faults: list = field(default_factory=list)
    """Each is given a batch's size, and may return the message of a failure."""
    on_open: list = field(default_factory=list)
    on_decode: list = field(default_factory=list)
    """Each is given the accelerator and its images before it decodes them."""
    events: list = field(default_factory=list)
    decoded: list = field(default_factory=list)
    accelerators: list = field(default_factory=list)
    runners: list = field(default_factory=list)
    lost: bool = False
    in_fp16: object = None
    """If set, the device uses fp16. It is given each picture and its outputs, and changes those in place."""

    def install(self, monkeypatch, *names):
        monkeypatch.setattr(FakeGpu, "device", self)
        for rung in names:
            monkeypatch.setitem(rungs.BACKENDS, rung, f"{__name__}:FakeGpu")
        return self

    def require(self):
        if self.lost:
            raise RuntimeError("the device was lost")


class DevicePicture:
    def __init__(self, device, pixels):
        self.device, self.pixels = device, pixels

    def __array__(self, dtype=None, copy=None):
        self.device.require()
        return self.pixels


class FakeAccelerator(Decoder):
    """Takes JPEGs that are at least 32 wide, and leaves those that it doubts."""

    name, on_device, max_images = "fake", True, 8

    def __init__(self, device, recipe, limits):
        self.device, self.closed = device, False
        self._cpu = CpuDecoder(recipe, limits, may_reduce=True)
        self._blank = np.zeros((*recipe.size, 3), np.uint8)

    def decode(self, images):
        taken = [item for item in images if item.header.width >= 32]
        pictures = iter(self._decode(taken) if taken else ())
        return [next(pictures) if item.header.width >= 32 else None for item in images]

    def start(self, images):
        """As on a GPU, a doubted file has a picture at first, which is a wrong one."""
        outcomes = self.decode(images)
        doubted = [place for place, picture in enumerate(outcomes) if picture is None]
        wrong = DevicePicture(self.device, self._blank)

        def wait():
            self.device.require()
            return doubted

        return Started([wrong if picture is None else picture for picture in outcomes], wait)

    def _decode(self, images):
        self.thread = threading.current_thread()
        for hook in self.device.on_decode:
            hook(self, images)
        self.device.require()
        self.device.decoded += [item.image for item in images]
        decoded = self._cpu.decode(images)
        return [None if isinstance(each, ImageError) else DevicePicture(self.device, each) for each in decoded]

    def close(self):
        self.closed = True


class FakeRunner(Runner):
    can_launch_ahead = can_change_threads = True

    def __init__(self, plan, device):
        super().__init__(plan)
        self.closed = False
        device.runners.append(self)
        self.device, self._cpu = device, Cpu("cpu").open(plan.but(rung="cpu", on_gpu=False, tuned=False))

    def launch(self, batch):
        size = self.padded_size(len(batch.pictures))
        self.device.events.append(("launch", size))

        def wait():
            self.device.events.append(("wait", size))
            self.device.require()
            for fault in self.device.faults:
                if message := fault(size):
                    raise RuntimeError(message)
            pictures = [np.asarray(each) for each in batch.pictures]
            outputs = self._cpu.launch(batch._replace(pictures=pictures))()
            for row, picture in enumerate(pictures if self.plan.half and self.device.in_fp16 else ()):
                self.device.in_fp16(picture, {name: rows[row] for name, rows in outputs.items()})
            return outputs

        return wait

    def warm_up_sizes(self):
        return [self.max_batch_size, *(size for size in (16, 8, 4, 2, 1) if size < self.max_batch_size)]

    def open_decoders(self, limits, cpu_threads):
        accelerators = [FakeAccelerator(self.device, self.plan.spec.recipe, limits) for _ in range(2)]
        self.device.accelerators += accelerators
        return Decoders([], accelerators)

    def close(self):
        self.closed = True
        self._cpu.close()


class FakeGpu(Backend):
    traits = Traits(on_gpu=True, takes_device_pictures=True)
    device = Device()

    def check_options(self, options):
        pass

    def prepare(self, plan):
        return plan.but(
            tuned=not self.traits.needs_child_check,
            half=plan.may_be_half and bool(self.device.in_fp16),
            settings=plan.settings.model_copy(update={"max_batch_size": 32}),
        )

    def fingerprint(self, plan):
        return None

    def open(self, plan):
        for hook in self.device.on_open:
            hook(plan)
        return FakeRunner(plan, self.device)
