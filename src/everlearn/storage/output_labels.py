"""The mapping from a network's outputs to class names.

Outputs are only ever appended. Renaming, merging and retiring change this mapping but no
output's index, so they are independent of the method.
"""

import hashlib
import secrets
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from everlearn.errors import UserError, make_unknown_name_error

RETIRED = ""


class LabelOutput(NamedTuple):
    name: str
    is_trained: bool = True  # False after a merge, since it then covers only a part of its class


class FormerName(NamedTuple):
    """A name that a rename or a merge replaced."""

    name: str
    current: str
    was_merged: bool


@dataclass(frozen=True)
class OutputLabels:
    """The class of each output, and the history of the class names. It is immutable.

    The fields are stored under their own names in the key "state" of a manifest.
    """

    outputs: tuple[LabelOutput, ...] = ()
    former_names: tuple[FormerName, ...] = ()
    retired_hashes: tuple[str, ...] = ()  # salted; the retired names themselves are not stored
    salt: str = ""

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        """Each output's class name; `RETIRED` if it has none."""
        return tuple(output.name for output in self.outputs)

    @cached_property
    def classes(self) -> tuple[str, ...]:
        """The distinct class names, in the order of their first outputs."""
        return tuple(name for name in dict.fromkeys(self.output_names) if name != RETIRED)

    @cached_property
    def training_indices(self) -> dict[str, int]:
        """The index of the output that each class's new images train."""
        outputs = enumerate(self.outputs)
        return {output.name: index for index, output in outputs if output.is_trained}

    def was_retired(self, name: str) -> bool:
        """Return whether `name` belonged to a retired class and is not in use again."""
        return _hash_name(name, self.salt) in self.retired_hashes

    def check_not_former(self, names: Collection[str]) -> None:
        """Raise `UserError` if a rename or a merge has replaced one of `names`."""
        for name, current, was_merged in self.former_names:
            if name in names:
                change = "merged into" if was_merged else "renamed to"
                raise UserError(
                    f"The class {name!r} was {change} {current!r}. Label these images {current!r}. "
                    f"If they show another class, learn them under a new name and rename that to "
                    f"{name!r}."
                )

    def add_classes(self, names: Collection[str]) -> Self:
        """Return the map with a new output for each of `names` that has no trained output."""
        self.check_not_former(names)
        outputs = list(self.outputs)
        for name in names:
            if name not in self.training_indices:
                outputs.append(LabelOutput(_validate_name(name)))
        return replace(self, outputs=tuple(outputs))._add_history(())

    def infer_history(self, task_classes: Sequence[Sequence[str]], sizes: Sequence[int]) -> Self:
        """Return the map with the history that earlier releases did not record.

        Args:
            task_classes: The names under which each task added its classes.
            sizes: The number of outputs that each task added.
        """
        changes = []
        start = 0
        for originals, size in zip(task_classes, sizes, strict=False):
            outputs = self.outputs[start : start + size]
            start += size
            if len(originals) == len(outputs):  # otherwise one output extends a merged class
                for original, output in zip(originals, outputs, strict=True):
                    changes.append(FormerName(original, output.name, not output.is_trained))
        return self._add_history(changes)

    def rename_class(self, old: str, new: str) -> Self:
        """Return the map in which the class `old` is named `new`."""
        self._check_known([old])
        if new != old and new in self.classes:
            raise UserError(
                f"There is a class {new!r} already. Choose another name, or merge them."
            )
        return self._reassign_outputs([old], _validate_name(new), is_merge=False)

    def merge_classes(self, names: Collection[str], into: str) -> Self:
        """Return the map in which the outputs of `names` belong to the class `into`."""
        self._check_known(names)
        if len({*names, into} & set(self.classes)) < 2:
            raise UserError("A merge needs two classes. Name another, or use rename.")
        return self._reassign_outputs(set(names) - {into}, _validate_name(into), is_merge=True)

    def retire_classes(self, names: Collection[str]) -> Self:
        """Return the map in which the outputs of `names` belong to no class."""
        self._check_known(names)
        if set(names) == set(self.classes):
            raise UserError("That would retire every class. Keep one, or start a new model.")
        return self._reassign_outputs(names, RETIRED, is_merge=True)

    def _reassign_outputs(self, names: Collection[str], new: str, is_merge: bool) -> Self:
        outputs = list(self.outputs)
        for index, output in enumerate(self.outputs):
            if output.name in names:
                outputs[index] = LabelOutput(new, output.is_trained and not is_merge)
        changes = [FormerName(name, new, is_merge) for name in sorted(names)]
        for former in self.former_names:
            if former.current in names:
                changes.append(FormerName(former.name, new, former.was_merged or is_merge))
        return replace(self, outputs=tuple(outputs))._add_history(changes)

    def _add_history(self, changes: Iterable[FormerName]) -> Self:
        """Record `changes`, and drop the history of every name that is in use."""
        latest = {former.name: former for former in (*self.former_names, *changes)}
        in_use = set(self.classes)
        unused = [former for former in latest.values() if former.name not in in_use]
        retired = [former.name for former in unused if former.current == RETIRED]
        salt = self.salt
        if retired and not salt:
            salt = secrets.token_hex(16)
        hashes = {*self.retired_hashes, *(_hash_name(name, salt) for name in retired)}
        hashes -= {_hash_name(name, salt) for name in in_use}
        former_names = tuple(former for former in unused if former.current != RETIRED)
        return type(self)(self.outputs, former_names, tuple(sorted(hashes)), salt)

    def _check_known(self, names: Collection[str]) -> None:
        if not names:
            raise UserError("No class is named. Give at least one.")
        for name in names:
            if name not in self.classes:
                raise make_unknown_name_error("class", name, self.classes[:20], self.classes[20:])


def _hash_name(name: str, salt: str) -> str:
    return hashlib.sha256(f"{salt}{name}".encode(errors="surrogatepass")).hexdigest()


def _validate_name(name: str) -> str:
    if not name.strip():
        raise UserError("A class name is blank. Give every class a name.")
    return name
