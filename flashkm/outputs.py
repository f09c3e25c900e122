"""Write a folder's result files so that a failure leaves the earlier ones as they were."""

import errno
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from flashkm.store.budget import reserve

STAGE_PREFIX = ".partial-"


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """The system's error for a failed write does not say which file it was."""
    try:
        yield
    except OSError as error:
        if error.filename:
            raise
        reason = os.strerror(error.errno) if error.errno else str(error)
        raise OSError(error.errno or errno.EIO, reason, str(path)) from None


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A scratch folder whose files move into `folder` if the block succeeds."""
    is_new = not folder.exists()
    if not (is_new or folder.is_dir()):
        raise NotADirectoryError(f"{folder} is a file, so it cannot be the folder for results")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=STAGE_PREFIX, dir=folder) as stage:
            yield Path(stage)
            files = sorted(Path(stage).iterdir())
            for path in files:
                with naming(folder / path.name), path.open("rb+") as file:
                    os.fsync(file.fileno())
            for path in files:
                path.replace(folder / path.name)
    except BaseException:
        if is_new:
            with suppress(OSError):
                folder.rmdir()
        raise


def new_npy(path: Path, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """A .npy file to fill through a memory map, with its disk space claimed."""
    with naming(path):
        array = np.lib.format.open_memmap(path, "w+", dtype, shape)
    with path.open("rb+") as file:
        reserve(file, path.stat().st_size, str(path))
    return np.asarray(array)


def write_json(path: Path, record: dict[str, Any]) -> None:
    with naming(path):
        path.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
