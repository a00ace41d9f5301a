"""Copy parts of one config into another, with all that they refer to."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from bundle_trainer.bundle import code
from bundle_trainer.bundle.config import Config

_UNKNOWN = object()


class Transplant:
    """`shared` gives the ids of `source` whose place the ids of `target` take, such as the device.

    `places` are the ids of `target` that the carried parts will fill. Nothing that those parts need may lead there.
    """

    def __init__(self, source: Config, target: Config, shared: Mapping[str, str], places: Sequence[str]) -> None:
        self._source, self._target, self._new_ids, self._places = source, target, dict(shared), places

    def drawing_on(self, source: Config) -> "Transplant":
        """Return a transplant from an edited copy of the source."""
        return Transplant(source, self._target, self._new_ids, self._places)

    def carry(self, node: Any) -> Any:
        """Return a part of the source as the target must write it, having added what it needs to the target."""
        carried = Config({"node": code.with_references(node, self._bring)})
        for id, text in list(carried.walk()):
            if isinstance(text, str):
                is_cuda = re.fullmatch(r"cuda(:\d+)?", text)
                carried[id] = code.reference("device") if is_cuda else code.moved_off_cuda(text, "device")
                self._add_imports(text)
        return carried["node"]

    def _bring(self, id: str) -> str:
        if id not in self._new_ids and id in self._source:
            name = id.replace("#", "_")
            self._new_ids[id] = name if self._is_one_variable(id, name) else self._target.free_id(name)
            self._target.content.setdefault(self._new_ids[id], None)
            self._target[self._new_ids[id]] = self.carry(self._source[id])
        return self._new_ids.get(id, id)

    def _is_one_variable(self, id: str, name: str) -> bool:
        """Tell whether both configs mean the same by a name, so that all of the target should follow the source.

        That holds for sizes and counts. Texts, such as keys and folders, may differ with good reason.
        """
        if set(self._places).intersection(self._target.reachable(name)):
            return False
        theirs, ours = self._source.value(id, _UNKNOWN), self._target.value(name, _UNKNOWN)
        if _UNKNOWN in (theirs, ours):
            return bool(self._source[id] == self._target.get(name))
        return theirs == ours or not any(isinstance(node, str) for _, node in Config({"both": [theirs, ours]}).walk())

    def _add_imports(self, text: str) -> None:
        if not code.is_expression(text):
            return
        present = [node for _, node in self._target.walk() if code.is_import(node)]
        for statement in dict.fromkeys(node for _, node in self._source.walk() if code.is_import(node)):
            if statement not in present and code.uses_import(text, statement):
                self._target["imports"] = [*(self._target[id] for id in self._target.steps("imports")), statement]
