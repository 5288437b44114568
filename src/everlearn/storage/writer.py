"""Changing a model directory, so that a crash at any step loses no version."""

import hashlib
import json
import re
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from typing import Any

from everlearn.errors import ModelFormatError, UserError
from everlearn.storage.checkpoint_file import describe_checkpoint, summarize_checkpoint
from everlearn.storage.files import (
    LOCK_NAME,
    Json,
    acquire_write_lock,
    rename_file,
    replace_file,
    to_json,
    write_new_file,
)
from everlearn.storage.reader import ModelReader, find_files
from everlearn.storage.schema import (
    ManifestSchema,
    compute_checksum,
    validate_document,
)

_COMMIT_KEYS = ("parent", "ancestors", "saved", "files", "sha256")  # `commit` sets these
_PENDING_POINTER_NAME = re.compile(r"\.model\.json\.[0-9]+\.pending")


class ModelStore(ModelReader):
    """A model directory that can be changed. Call its other methods while holding the lock."""

    _lock_owner: int | None = None  # the thread that holds the lock

    @contextmanager
    def lock_for_update(self, version: int) -> Iterator[None]:
        """Hold the write lock, and require that `version` is current. The lock is reentrant."""
        with (
            nullcontext()
            if self._lock_owner == threading.get_ident()
            else self.acquire_write_lock()
        ):
            if self.get_current_version() != version:
                raise UserError(f"{self.path} has changed since it was opened. Open it again.")
            yield

    @contextmanager
    def acquire_write_lock(self) -> Iterator[None]:
        """Hold the write lock, even if model.json is damaged. An absent directory is created."""
        if self.path.is_file() or self._is_foreign_directory():
            raise UserError(
                f"{self.path} has files, but is not a model directory. Give a new directory."
            )
        self._check_directories_are_unshared()
        is_new = not self.path.exists()
        with acquire_write_lock(self.path):
            self._lock_owner = threading.get_ident()
            try:
                self._versions_directory.mkdir(exist_ok=True)
                yield
            finally:
                self._lock_owner = None
                if is_new and not (self.list_versions() or self.checkpoint_path.exists()):
                    self._remove_empty_directory()

    def _is_foreign_directory(self) -> bool:
        if all(path.name.startswith(".") for path in self.path.glob("*")):
            return False
        if not self._versions_directory.is_dir():
            return True
        has_model = (
            self._pointer_path.exists() or self.checkpoint_path.exists() or self.list_versions()
        )
        return not has_model and any(self._versions_directory.glob("[!.]*"))

    def _check_directories_are_unshared(self) -> None:
        """Refuse a link into another model, whose files would count as unreferenced here."""
        for directory in (self._versions_directory, self._files_directory):
            owner = directory.resolve().parent
            if owner != self.path.resolve() and (owner / self._pointer_path.name).exists():
                raise UserError(
                    f"{directory} is a link into the model {owner}, which a write could damage. "
                    "Replace the link with a copy."
                )

    def _remove_empty_directory(self) -> None:
        """Undo the creation of the directory, but keep whatever a user has put in it since."""
        for path in (self._pointer_path, self.path / LOCK_NAME):
            with suppress(OSError):
                path.unlink()
        for directory in (self._versions_directory, self._files_directory, self.path):
            with suppress(OSError):
                directory.rmdir()

    def commit(
        self,
        manifest: Mapping[str, Any],
        files: Iterable[tuple[str, bytes]],
        *,
        completes_task: bool = False,
    ) -> int:
        """Add a version, make it current, and return its number.

        A checkpoint cannot resume on the new version, so it is deleted.

        Args:
            manifest: The version's description, without its lineage, time and files.
            files: Pairs of a name and the content of a tensor file.
            completes_task: Whether this commits the checkpoint's task. If not, deleting the
                checkpoint gives a warning.
        """
        self._discard_failed_commits()
        pointer = self.read_pointer()
        parent = pointer["version"]
        problem = self.describe_outdated_pointer()
        if problem:
            warnings.warn(f"{problem} This change builds on version {parent}.", stacklevel=1)
        if (
            not self._pointer_path.exists()
        ):  # so that a version without a pointer always means damage
            replace_file(self._pointer_path, to_json(pointer))
        version = self.get_next_version()
        lineage = {parent, *self.list_ancestors(parent)} - {0}
        ancestors = sorted(lineage.intersection([parent, *self.list_versions()]), reverse=True)
        pending_pointer = self._get_pending_pointer_path(version)
        self._files_directory.mkdir(exist_ok=True)
        try:
            write_new_file(pending_pointer, _encode_pointer(version, version, ancestors))
            digests = {name: self._write_tensor_file(content) for name, content in files}
            saved = datetime.now(UTC).isoformat(timespec="seconds")
            document = {"parent": parent, "ancestors": ancestors, "saved": saved, **manifest}
            self._write_manifest(version, document | {"files": digests})
            rename_file(pending_pointer, self._pointer_path)
        finally:
            with suppress(OSError):  # the next commit or prune tries again
                self._discard_failed_commits()
        if completes_task:
            self.checkpoint_path.unlink(missing_ok=True)
        else:
            self.discard_checkpoint()
        return version

    def commit_revision(self, changes: Mapping[str, Any]) -> int:
        """Commit the current version's verified files again, with `changes` to its manifest."""
        version = self.require_version()
        manifest = self.read_manifest(version)
        contents = self.load_current(lambda number: list(self.read_tensor_files(number)))
        files = zip(manifest["files"], contents, strict=True)
        inherited = {key: value for key, value in manifest.items() if key not in _COMMIT_KEYS}
        return self.commit(inherited | dict(changes), files)

    def get_next_version(self) -> int:
        """Return the number that the next commit will have."""
        return self._find_highest_number() + 1

    def switch_version(self, version: int) -> None:
        """Make `version` current if it is intact. This also replaces a damaged model.json."""
        self.verify_version(version, set())
        ancestors = self.list_ancestors(version)
        content = _encode_pointer(version, self._find_highest_number(), ancestors)
        replace_file(self._pointer_path, content)

    def delete_versions(self, versions: Iterable[int]) -> None:
        """Delete `versions`, and every unreferenced file. The caller verifies what remains."""
        pointer = self.read_pointer()
        highest_number = self._find_highest_number()
        if pointer["newest"] < highest_number:  # so that no deleted number is used again
            replace_file(self._pointer_path, to_json(pointer | {"newest": highest_number}))
        self._discard_failed_commits()
        for version in versions:
            self._get_manifest_path(version).unlink()
        self._delete_unreferenced_files()

    def discard_checkpoint(self) -> None:
        """Delete the checkpoint, if there is one, with a warning that says what it held."""
        summary = summarize_checkpoint(self.checkpoint_path)
        if summary:
            self.checkpoint_path.unlink()
            warnings.warn(
                f"Deleted {self.checkpoint_path}, {describe_checkpoint(summary)}. "
                "Repeating that update trains it again from the start.",
                stacklevel=1,
            )

    def _find_highest_number(self) -> int:
        numbers = self.list_versions()
        with suppress(ModelFormatError):
            pointer = self.read_pointer()
            numbers += [pointer["version"], pointer["newest"]]
        return max(numbers, default=0)

    def _write_manifest(self, version: int, document: Json) -> None:
        path = self._get_manifest_path(version)
        manifest = json.loads(to_json(document))  # the checksum covers what a reader will parse
        validate_document(manifest, ManifestSchema, path)
        replace_file(path, to_json(manifest | {"sha256": compute_checksum(manifest)}))

    def _write_tensor_file(self, content: bytes) -> str:
        digest = hashlib.sha256(content).hexdigest()
        path = self._get_tensor_path(digest)
        if not (path.is_file() and path.read_bytes() == content):
            replace_file(path, content)
        return digest

    def _discard_failed_commits(self) -> None:
        """Delete what was written by commits that never renamed their pending pointer."""
        pending_pointers = find_files(self.path, _PENDING_POINTER_NAME)
        if not pending_pointers:
            return
        for number in set(self._list_manifest_numbers()) - set(self.list_versions()):
            self._get_manifest_path(number).unlink()
        self._delete_unreferenced_files()
        for path in pending_pointers:
            path.unlink()

    def _delete_unreferenced_files(self) -> None:
        for path in self.find_unreferenced_files():
            path.unlink()


def _encode_pointer(version: int, newest: int, ancestors: list[int]) -> bytes:
    return to_json({"version": version, "newest": newest, "ancestors": ancestors})
