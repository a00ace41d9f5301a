"""Give learning-rate schedules another length in the middle of a run."""

import warnings
from collections.abc import Mapping
from typing import Any

from monai.bundle import ConfigParser
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from bundle_trainer.bundle.code import is_import
from bundle_trainer.bundle.config import Config
from bundle_trainer.bundle.discovery import Ids


class Schedules:
    """Builds the schedules again from the config, so any scheduler works without `bt` knowing its arguments."""

    def __init__(self, config: Config, ids: Ids, built: Mapping[str, Any]) -> None:
        self._config, self._ids = config, ids
        self._built = built
        self._all = [
            id for id, part in self._built.items() if isinstance(part, LRScheduler) and config.source(id) == id
        ]
        inner = {each for id in self._all for each in config.reachable(id)[1:]}
        self._outer = [id for id in self._all if id not in inner and not isinstance(self._built[id], ReduceLROnPlateau)]
        self._optimizers = list(dict.fromkeys(self._built[id].optimizer for id in self._outer))

    def _uses(self, id: str, source: str | None) -> bool:
        return source in self._config.reachable(id, stop=self._ids.optimizers)

    @property
    def follow_epochs(self) -> bool:
        return any(self._uses(id, self._ids.epochs) for id in self._outer)

    @property
    def exist(self) -> bool:
        return bool(self._all)

    def rebuild(self, epochs: int, renumber: Mapping[int, int] | None = None) -> None:
        """Put each schedule where it would be by now in a run of `epochs`.

        `renumber` translates a count of steps, for when an epoch no longer has as many as before.
        """
        if not (self.follow_epochs or (renumber and any(self._uses(id, self._ids.train_loader) for id in self._outer))):
            return
        config = Config(self._config.content)
        if self._ids.epochs:
            config[self._ids.epochs] = epochs
        used = config.reachable(*self._outer, stop=(*self._ids.optimizers, self._ids.train_loader or ""))
        stale = {id for id in used if id in self._all or self._uses(id, self._ids.epochs)}
        stale |= {id for id in used if set(self._all) & set(config.reachable(id))}
        parser = ConfigParser(config.content)
        parser.parse()
        parser.ref_resolver.resolved_content.update(
            (id.replace("#", "::"), part)
            for id, part in self._built.items()
            if id not in stale and not is_import(config.get(id))
        )
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group.pop("initial_lr", group["lr"])
        done = {id: (renumber or {}).get(self._built[id].last_epoch, self._built[id].last_epoch) for id in self._outer}
        new = {id: parser.get_parsed_content(id) for id in self._outer}
        with warnings.catch_warnings():
            # These steps only catch up, so the optimizer takes none with them.
            warnings.filterwarnings("ignore", r"(Detected call of|Seems like) .*`optimizer\.step\(\)`", UserWarning)
            for step in range(max(done.values())):
                for id, scheduler in new.items():
                    if step < done[id]:
                        scheduler.step()
        for id in self._all:  # Handlers hold the old objects.
            if id in used:
                vars(self._built[id]).update(vars(parser.get_parsed_content(id)))
