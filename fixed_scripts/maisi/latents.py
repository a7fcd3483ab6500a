"""The embeddings on disk: finding, checking and reading them."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import torch

from fixed_scripts.common.errors import InputError
from fixed_scripts.common.jsonfile import Entry
from fixed_scripts.common.ranks import Ranks
from fixed_scripts.maisi.config import Config

READERS = 6
CONDITION_SCALE = 100

logger = logging.getLogger("training")

Sample = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Layout:
    """What the network needs of each embedding."""

    dimensions: int
    channels: int
    multiple_of: int
    conditions: dict[str, int]
    """The keys of the JSON file beside it, and the length of each."""

    def check(self, path: Path) -> tuple[int, ...]:
        shape = tuple(_open(path).shape)
        if len(shape) != self.dimensions + 1 or shape[-1] != self.channels:
            raise InputError(
                f"{path}: its shape is {shape}, but `diffusion_unet_def` takes {self.dimensions} "
                f"spatial axes and then {self.channels} channels"
            )
        if any(size % self.multiple_of or not size for size in shape[:-1]):
            raise InputError(
                f"{path}: its size is {shape[:-1]}, but the levels of `diffusion_unet_def` need "
                f"multiples of {self.multiple_of}"
            )
        self._read_conditions(path)
        return shape

    def read(self, path: Path) -> Sample:
        try:
            voxels = _open(path).get_fdata(dtype=np.float32, caching="unchanged")
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"{path}: cannot be read: {error}") from None
        if not np.isfinite(voxels).all():
            raise InputError(f"{path}: holds NaN or infinite values")
        image = torch.from_numpy(np.ascontiguousarray(np.moveaxis(voxels, -1, 0)))
        return {"image": image, **self._read_conditions(path)}

    def _read_conditions(self, path: Path) -> Sample:
        if not self.conditions:
            return {}
        file = Entry.load(path.with_name(f"{path.name}.json"))
        return {
            key: torch.tensor(file[key].numbers(length)) * CONDITION_SCALE
            for key, length in self.conditions.items()
        }


def find(config: Config, *, skip_missing: bool) -> list[str]:
    """The embeddings of the training images, relative to their folder."""
    listed = Entry.load(config.data_list)["training"]
    images = (item["image"].text() for item in listed.items())
    names = [image.replace(".nii.gz", "_emb.nii.gz") for image in images]
    if not names:
        raise listed.error("is empty")
    found = [name for name in names if (config.embeddings / name).is_file()]
    if len(found) < len(names):
        first = config.embeddings / min(set(names) - set(found))
        problem = (
            f"{config.data_list}: {len(names) - len(found)} of the {len(names)} images in "
            f"`training` have no embedding under `embedding_base_dir`, such as {first}"
        )
        if not found:
            raise InputError(problem)
        if not skip_missing:
            raise InputError(f"{problem}. Create them, or pass --skip_missing.")
        logger.warning("%s. Training goes on without them.", problem)
    return found


def check_all(
    paths: Sequence[Path], layout: Layout, batch_size: int, ranks: Ranks, *, read_voxels: bool
) -> None:
    def check(path: Path) -> tuple[int, ...]:
        shape = layout.check(path)
        if read_voxels:
            layout.read(path)
        return shape

    def check_share() -> dict[tuple[int, ...], Path]:
        share = paths[ranks.rank :: ranks.size]
        with ThreadPoolExecutor(READERS) as readers:
            return dict(zip(readers.map(check, share), share, strict=True))

    shapes = {shape: path for share in ranks.each(check_share) for shape, path in share.items()}
    if batch_size > 1 and len(shapes) > 1:
        examples = " and ".join(f"{path} is {shape}" for shape, path in list(shapes.items())[:2])
        raise InputError(f"{examples}; with several sizes, `batch_size` must be 1")


def _open(path: Path) -> Any:
    try:
        return nibabel.load(path)
    except Exception as error:
        raise InputError(f"{path}: not a readable NIfTI file: {error}") from None
