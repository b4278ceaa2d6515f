"""New models without downtime: read the settings again, prove the new models beside the old, then switch."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from msgspec import Struct

from ..config.settings import ServerSettings, Settings
from ..config.settings_loader import load_settings
from ..core.failures import as_classify_error
from ..core.spec import ModelSpec
from ..engine.protocol import EngineStatus
from ..errors import ClassifyError, ConfigError, ProviderError
from .access import api_key_of
from .metrics import Tally
from .redaction import without_paths
from .watching import ModelFiles, Stamps, files_of, named_paths, stamp

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.25
SETTLE_SECONDS = 2
LONE_WEIGHTS_SECONDS = 10
"""New weights wait this long for their labels and recipe to be replaced too."""


class SettingsSource:
    """This keeps what the server was started with, so that its config file can be read again under the same flags."""

    def __init__(self, flags: Mapping[str, Any]) -> None:
        self._flags = flags
        self.made_key: str | None = None

    @property
    def files(self) -> list[Path]:
        config = self._flags.get("config") or os.environ.get("CLASSIFY_CONFIG")
        return [Path(config)] if config else []

    def read(self) -> Settings:
        return self.with_key(load_settings(**self._flags))

    def with_key(self, settings: Settings) -> Settings:
        """Return the settings with the key that the server made, unless they have one of their own."""
        if not self.made_key or settings.server.api_key or settings.server.allow_anonymous:
            return settings
        return settings.model_copy(update={"server": settings.server.model_copy(update={"api_key": self.made_key})})

    def has_changed_since(self, settings: Settings) -> bool:
        """Tell whether the config file now gives other settings. A pipe cannot be read again."""
        try:
            return any(file.is_file() for file in self.files) and self.read() != settings
        except ClassifyError:
            return True

    def read_again(self, before: Settings) -> Settings:
        """Read the settings for a reload. A config that has lost its content does not ask for the defaults."""
        for file in self.files:
            if file.exists() and not file.is_file():
                raise ConfigError(f"the config {file} is a pipe or a device, which can be read only once; use a file")
        settings = self.read()
        if self.files and _names_a_model(before) and not _names_a_model(settings):
            raise ConfigError(
                f"the config {self.files[0]} no longer names a model; name one, even if it is the default"
            )
        return settings


def _names_a_model(settings: Settings) -> bool:
    return all("model" in model.model_fields_set for model in settings.models)


class ReloadStatus(Struct):
    """`error` says why the last reload failed. `needs_restart` names the changed settings that are not in use."""

    under_way: bool = False
    succeeded: int = 0
    error: dict[str, str] | None = None
    needs_restart: list[str] = []


class Generation(Protocol):
    """A generation is the models of one reading of the settings, with the engines that run them."""

    settings: Settings
    specs: list[ModelSpec]
    stamps: Stamps
    """These are taken before an engine loads anything. Only the specs tell where external weights lie."""

    async def load(self) -> None:
        """Return once every model has run. It may be cancelled."""

    def replicas(self, model: int) -> list[EngineStatus]: ...

    async def close(self) -> None: ...


Kind = TypeVar("Kind", bound=Generation)


class Reloader(Generic[Kind]):
    """This runs one reload at a time, so that no more than two generations are ever in memory."""

    def __init__(
        self,
        source: SettingsSource,
        settings: Settings,
        create: Callable[[Settings], Kind],
        switch: Callable[[Kind, Kind], Awaitable[None]],
        tally: Tally,
    ) -> None:
        """`switch` moves requests from the old generation to the new, and returns when the old has none left."""
        self.status = ReloadStatus()
        self._source, self._create, self._switch, self._tally = source, create, switch, tally
        self._stamps = stamp([*source.files, *files_of(settings, [])])
        self.current, self._first_max_bytes = create(settings), settings.limits.max_bytes
        # The config was read before it was stamped.
        self._asked, self._interrupted = False, settings.server.watch and source.has_changed_since(settings)
        self._model_files: list[ModelFiles] = []
        tally["reloads", "ok"] += 0

    def ask(self) -> None:
        self._asked = True

    async def is_due(self) -> bool:
        """Tell whether a reload is under way, or is about to be."""
        changed = self.current.settings.server.watch and await self._look() != self._stamps
        return changed or self._asked or self._interrupted or self.status.under_way

    async def run(self) -> None:
        """Reload whenever that is wanted. The first generation must have found its models."""
        self._stamps = self.current.stamps | self._stamps
        self._note_model_files()
        while True:
            await self._until_wanted()
            as_they_are, self._asked, self._interrupted = self._asked, False, False
            self.status.under_way = True
            try:
                await self._reload(as_they_are)
            except Exception as error:
                self._note_failure(error)
            finally:
                self.status.under_way = False

    async def _look(self) -> Stamps:
        return await asyncio.to_thread(stamp, list(self._stamps))

    async def _until_wanted(self) -> None:
        seen, since = self._stamps, time.monotonic()
        while not self._asked:
            await asyncio.sleep(POLL_SECONDS)
            if self.current.settings.server.watch or self._interrupted:
                if (now := await self._look()) != seen:
                    seen, since = now, time.monotonic()
                elif self._interrupted or now != self._stamps:
                    alone = any(files.has_weights_alone(now) for files in self._model_files)
                    if time.monotonic() - since >= (LONE_WEIGHTS_SECONDS if alone else SETTLE_SECONDS):
                        return

    def _note_model_files(self) -> None:
        earlier = {files.model: files for files in self._model_files}
        pairs = zip(self.current.settings.models, self.current.specs, strict=True)
        self._model_files = [ModelFiles(model, spec, self._stamps) for model, spec in pairs]
        self._config_stamps = [self._stamps[file] for file in self._source.files]
        for files in self._model_files:
            if files.model in earlier:
                files.follow(earlier[files.model])

    def _check_whole(self, settings: Settings, stamps: Stamps) -> None:
        edited = [stamps[file] for file in self._source.files] != self._config_stamps
        wanted = [named_paths(settings.with_model(model)) for model in settings.models]
        for model, files in zip(self.current.settings.models, self._model_files, strict=True):
            # Whoever points the config at other files no longer needs the old ones.
            if not edited or named_paths(settings.with_model(model)) in wanted:
                files.check_whole(stamps)

    def _check_labels_have_come(self, new: Kind) -> None:
        """Refuse weights whose own file names other classes than before, while the labels in use have stayed."""
        for old, files in zip(self.current.specs, self._model_files, strict=True):
            for spec in new.specs:
                if spec.name == old.name and _renames_classes_alone(old, spec):
                    raise files.half_copied("its weights name other classes but its labels are the same", "copy those")

    async def _reload(self, as_they_are: bool) -> None:
        old = self.current
        self._stamps = stamps = await self._look()
        settings = self._read_settings()
        if not as_they_are:
            self._check_whole(settings, stamps)
        logger.info("reloading: the old models serve until the new ones have run")
        new = self._create(settings)
        try:
            if changed := await self._load_unless_changed(new):
                # The labels may have been read before the change, and the weights after it.
                logger.info("%s changed during the reload, which starts again once it has settled", changed)
                self._interrupted = True
                return
            if not as_they_are:
                self._check_labels_have_come(new)
            for index in range(len(new.specs)):
                _check_not_degraded(old, new, index)
            self.current, self.status.error = new, None
        finally:
            if self.current is not new:
                await new.close()
        self._stamps = new.stamps | self._stamps
        self._note_model_files()
        try:
            await self._switch(old, new)
        finally:
            await old.close()
        self.status.succeeded += 1
        self._tally["reloads", "ok"] += 1
        names = (f"{spec.name} ({spec.content_hash[:12]})" for spec in new.specs)
        logger.info("reloaded: now serving %s", ", ".join(names))

    def _read_settings(self) -> Settings:
        settings, server = self._source.read_again(self.current.settings), self.current.settings.server
        # A key that has been replaced must stop working at once. One that is only taken away stays.
        if api_key_of(settings.server):
            server = server.model_copy(update={"api_key": settings.server.api_key, "allow_anonymous": False})
        files = [*self._source.files, *files_of(settings, []), *files_of(self.current.settings, self.current.specs)]
        self._stamps = {path: self._stamps.get(path, found) for path, found in stamp(files).items()}
        changed = [key for key in ServerSettings.model_fields if getattr(settings.server, key) != getattr(server, key)]
        if server.grpc_port is not None and settings.limits.max_bytes > self._first_max_bytes:
            changed.append("max_bytes, for gRPC")
        self.status.needs_restart = changed
        if changed:
            logger.warning("these settings keep their old values, since they need a restart: %s", ", ".join(changed))
        return settings.model_copy(update={"server": server})

    async def _load_unless_changed(self, new: Kind) -> Path | None:
        """Load a generation, or stop and return the first file that changes meanwhile."""
        loading = asyncio.create_task(new.load())
        try:
            while True:
                done, _ = await asyncio.wait([loading], timeout=POLL_SECONDS)
                for path, found in (await self._look()).items():
                    if found != self._stamps[path]:
                        return path
                if done:
                    loading.result()
                    return None
        finally:
            loading.cancel()
            await asyncio.gather(loading, return_exceptions=True)

    def _note_failure(self, error: Exception) -> None:
        known = as_classify_error(error)
        message = without_paths(known.message, self.current.settings, self._source.files)
        self.status.error = {"code": known.code, "message": message}
        self._tally["reloads", known.code] += 1
        bug = None if known is error else error
        logger.error("the reload failed, so the old models go on serving: %s", known.message, exc_info=bug)


def _renames_classes_alone(old: ModelSpec, new: ModelSpec) -> bool:
    heads = zip(old.heads, old.as_found.labels, new.heads, new.as_found.labels, strict=False)
    return any(
        was_inside and head.labels == before.labels and inside not in (None, was_inside, head.labels)
        for before, was_inside, head, inside in heads
    )


def _check_not_degraded(old: Generation, new: Generation, index: int) -> None:
    """Refuse a new model that a failure or a full GPU has made slower, since the old one can go on serving."""
    name = new.specs[index].name
    before = old.replicas(next((n for n, spec in enumerate(old.specs) if spec.name == name), 0))
    after = new.replicas(index)
    cause = next((status.memory_shortage for status in after if status.memory_shortage), None)
    if cause and not any(status.memory_shortage for status in before):
        advice = "make room, lower max_batch_size, or restart the server"
        raise ClassifyError("out_of_memory", f"{name} does not fit in memory beside the old models; {advice}: {cause}")
    if sum(status.on_gpu for status in after) < min(len(after), sum(status.on_gpu for status in before)):
        for status in after:
            for rung, reason in status.passed_over.items():
                if not status.on_gpu and any(each.provider == rung for each in before):
                    advice = f"to run it on {status.provider}, take {rung} out of its providers"
                    raise ProviderError(f"{name} cannot run on {rung}, as the old model does; {advice}: {reason}")
