"""Reading a model directory: immutable numbered versions, and a pointer to the current one."""

import hashlib
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from everlearn.errors import ModelFormatError, UserError
from everlearn.storage.files import (
    Json,
    PathLike,
    get_file_size,
    make_format_error,
    open_stored_file,
    read_json,
)
from everlearn.storage.schema import (
    DIGEST_PATTERN,
    ManifestSchema,
    PointerSchema,
    matches_checksum,
    validate_document,
)

# Only files with these names are ever deleted: a user may keep others in the directory.
_MANIFEST_NAME = re.compile(r"((?!0000)[0-9]{4}|[1-9][0-9]{4,})\.json")
_TENSOR_FILE_NAME = re.compile(rf"{DIGEST_PATTERN}\.safetensors")
_TEMPORARY_NAME = re.compile(
    rf"\.(model\.json|[0-9]+\.json|(unfinished|{DIGEST_PATTERN})\.safetensors)\.draft"
)


def find_files(directory: Path, pattern: re.Pattern[str]) -> list[Path]:
    """Return the entries of `directory` whose whole name matches `pattern`."""
    return [path for path in directory.glob("*") if pattern.fullmatch(path.name)]


class ModelReader:
    """A version is a manifest. Its files are named by their hashes, so versions share them.

    A commit first writes the next model.json under a pending name, and ends by renaming it. A
    manifest is therefore uncommitted only while its pending pointer exists. Every other manifest
    is a version, whatever model.json says: that file may have been restored from an old copy.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser().absolute()  # independent of a later chdir
        self.checkpoint_path = self.path / "unfinished.safetensors"
        self._pointer_path = self.path / "model.json"
        self._versions_directory = self.path / "versions"
        self._files_directory = self.path / "files"

    def read_pointer(self) -> Json:
        """Return the validated content of model.json; version 0 if there is no model yet."""
        has_manifests = bool(self._list_manifest_numbers())
        if self._pointer_path.exists():
            return validate_document(
                read_json(self._pointer_path), PointerSchema, self._pointer_path
            )
        if has_manifests:
            problem = "is missing, so the directory holds no model that is marked as current"
            raise make_format_error(self._pointer_path, problem)
        return {"version": 0, "newest": 0}

    def get_current_version(self) -> int:
        """Return the current version; 0 before the first commit."""
        try:
            return self.read_pointer()["version"]
        except ModelFormatError as error:
            raise self.add_recovery_advice(error, 0) from error

    def require_version(self) -> int:
        """Return the current version, or raise `UserError` if there is no model."""
        version = self.get_current_version()
        if not version:
            raise UserError(
                f"{self.path} holds no model. Give the directory that contains model.json."
            )
        return version

    def list_versions(self) -> list[int]:
        """Return the numbers of the committed manifests, intact or not, in ascending order."""
        numbers = self._list_manifest_numbers()
        if numbers and self._is_uncommitted(numbers[-1]):
            return numbers[:-1]
        return numbers

    def _list_manifest_numbers(self) -> list[int]:
        return sorted(
            int(path.stem) for path in find_files(self._versions_directory, _MANIFEST_NAME)
        )

    def _is_uncommitted(self, number: int) -> bool:
        if not self._get_pending_pointer_path(number).exists():
            return False
        try:
            # A backup that ran during a commit may keep a pending pointer beside later versions.
            return number > self.read_pointer()["newest"]
        except ModelFormatError:
            return False

    def read_manifest(self, version: int) -> Json:
        """Return the validated manifest of `version`."""
        path = self._get_manifest_path(version)
        return validate_document(read_json(path), ManifestSchema, path)

    def read_tensor_files(self, version: int) -> Iterator[bytes]:
        """Yield the content of each file of `version`, verified against its hash."""
        manifest = self.read_manifest(version)
        if not matches_checksum(manifest):
            warnings.warn(
                f"{self._get_manifest_path(version)} does not match its checksum. "
                "Unless you edited it, restore it from a copy or roll back.",
                stacklevel=1,
            )
        for digest in manifest["files"].values():
            with open_stored_file(self._get_tensor_path(digest)) as file:
                content = file.read()
            self._check_digest(digest, hashlib.sha256(content).hexdigest())
            yield content

    def get_state_path(self, version: int) -> Path:
        """Return the file of `version` that has all its tensors but the backbone and the images."""
        return self._get_tensor_path(self.read_manifest(version)["files"]["state"])

    def load_current[Result](self, load: Callable[[int], Result]) -> Result:
        """Return `load(version)` for the current version, which is 0 if there is no model yet.

        If another process replaces and prunes that version meanwhile, `load` is called again.
        Otherwise a `ModelFormatError` from `load` is raised with the number of an intact version.
        """
        while True:
            version = self.get_current_version()
            try:
                return load(version)
            except ModelFormatError as error:
                if self.get_current_version() == version:
                    raise self.add_recovery_advice(error, version) from error

    def verify_version(self, version: int, verified_digests: set[str]) -> None:
        """Raise `ModelFormatError` unless the manifest and every file of `version` are intact.

        Files in `verified_digests` are not read again, and intact files are added to it.
        """
        manifest = self.read_manifest(version)
        if not matches_checksum(manifest):
            raise make_format_error(
                self._get_manifest_path(version), "is damaged: its checksum has changed"
            )
        for digest in manifest["files"].values():
            if digest not in verified_digests:
                with open_stored_file(self._get_tensor_path(digest)) as file:
                    self._check_digest(digest, hashlib.file_digest(file, "sha256").hexdigest())
                verified_digests.add(digest)

    def filter_intact(self, versions: Iterable[int]) -> Iterator[int]:
        """Yield those of `versions` that are intact, verifying each only when it is reached."""
        verified_digests: set[str] = set()
        for version in versions:
            try:
                self.verify_version(version, verified_digests)
            except ModelFormatError:
                continue
            yield version

    def describe_outdated_pointer(self) -> str | None:
        """Describe the problem if model.json predates an intact version, as an old copy does."""
        pointer = self.read_pointer()
        unknown_versions = [number for number in self.list_versions() if number > pointer["newest"]]
        newest = next(self.filter_intact(reversed(unknown_versions)), None)
        if newest is None:
            return None
        return (
            f"{self._pointer_path} names version {pointer['version']} and was written before "
            f"version {newest}, so it may be an old copy. everlearn rollback --to {newest} makes "
            "the newest version current."
        )

    def list_ancestors(self, version: int) -> list[int]:
        """Return the known ancestors of `version`, nearest first. Some may have been pruned."""
        ancestors: list[int] = []
        while version:
            parents = [parent for parent in self._read_parents(version) if 0 < parent < version]
            ancestors += parents
            version = min(parents, default=0)
        return ancestors

    def _read_parents(self, version: int) -> list[int]:
        """Return the parent of `version`, followed by any further ancestors that were recorded."""
        with suppress(ModelFormatError):
            manifest = self.read_manifest(version)
            if matches_checksum(manifest):
                return manifest.get("ancestors", [manifest["parent"]])
        with suppress(ModelFormatError):
            pointer = self.read_pointer()
            if pointer["version"] == version:
                return pointer.get("ancestors", [])
        return []

    def rank_other_versions(self, version: int) -> list[int]:
        """List the ancestors of `version`, nearest first, then all others, newest first."""
        others = set(self.list_versions()) - {version}
        ancestors = others.intersection(self.list_ancestors(version))
        return sorted(ancestors, reverse=True) + sorted(others - ancestors, reverse=True)

    def add_recovery_advice(self, error: ModelFormatError, version: int) -> ModelFormatError:
        """Return a copy of `error`, which is about `version`, that names an intact version."""
        with suppress(UserError, OSError):  # the advice must not hide the error
            for intact in self.filter_intact(self.rank_other_versions(version)):
                return ModelFormatError(
                    f"{error} Version {intact} is intact: "
                    f"everlearn rollback --to {intact} makes it the current one."
                )
        return ModelFormatError(str(error))

    def get_size(self, version: int | None = None) -> int:
        """Return the size in bytes of `version`, or by default of the whole directory."""
        paths: Iterable[Path] = self.path.rglob("*")
        if version:
            files = self.read_manifest(version)["files"].values()
            paths = [self._get_manifest_path(version), *map(self._get_tensor_path, files)]
        return sum(map(get_file_size, paths))

    def find_unreferenced_files(self) -> list[Path]:
        """Return leftover temporary files, and the tensor files that no manifest names."""
        temporary_files = []
        for directory in (self.path, self._versions_directory, self._files_directory):
            temporary_files += find_files(directory, _TEMPORARY_NAME)
        unreferenced = set(find_files(self._files_directory, _TENSOR_FILE_NAME))
        for version in self.list_versions():
            try:
                manifest = self.read_manifest(version)
            except UserError:
                return temporary_files  # this manifest may name any file
            if not matches_checksum(manifest):
                return temporary_files
            unreferenced.difference_update(map(self._get_tensor_path, manifest["files"].values()))
        return temporary_files + sorted(unreferenced)

    def _check_digest(self, expected: str, actual: str) -> None:
        if actual != expected:
            raise make_format_error(
                self._get_tensor_path(expected), "is damaged: its hash has changed"
            )

    def _get_pending_pointer_path(self, version: int) -> Path:
        return self.path / f".model.json.{version}.pending"

    def _get_manifest_path(self, version: int) -> Path:
        return self._versions_directory / f"{version:04}.json"

    def _get_tensor_path(self, digest: str) -> Path:
        return self._files_directory / f"{digest}.safetensors"
