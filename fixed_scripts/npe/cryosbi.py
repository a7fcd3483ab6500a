"""The default task: the priors, simulator and network of the user's installed cryoSBI."""

import hashlib
import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fixed_scripts.common import spelling
from fixed_scripts.common.errors import InputError
from fixed_scripts.common.jsonfile import Entry
from fixed_scripts.npe.task import Task, positive, positive_range

FLOWS = ("MAF", "NSF", "SOSPF")

logger = logging.getLogger("training")

_NOT_FINITE = ": the images would not be finite"


def task(image: Entry, training: Entry, device: torch.device) -> Task:
    imaging, network = image_settings(image), network_settings(training)
    models = read_models(image["MODEL_FILE"])
    try:
        from cryo_sbi.inference.models.build_models import build_npe_flow_model
        from cryo_sbi.inference.models.embedding_nets import EMBEDDING_NETS
        from cryo_sbi.inference.priors import get_image_priors
        from cryo_sbi.wpa_simulator.cryo_em_simulator import cryo_em_simulator
    except ImportError as error:
        raise InputError(
            f"cryoSBI cannot be imported ({error}). Install it from a clone of "
            "flatironinstitute/cryoSBI, or pass --task or --demo."
        ) from None

    network["MODEL"] = spelled_as_in(FLOWS, training["MODEL"])
    network["EMBEDDING"] = spelled_as_in(EMBEDDING_NETS, training["EMBEDDING"])
    try:
        estimator = build_npe_flow_model(network)
    except NotImplementedError as error:
        raise training.error(f"has a `MODEL` or `EMBEDDING` that cryoSBI lacks: {error}") from None
    prior = get_image_priors(len(models) - 1, imaging, device="cpu")
    digest = hashlib.sha256(models.numpy().tobytes()).hexdigest()[:16]
    models = models.to(device)
    grid = [torch.tensor(float(imaging[key]), device=device) for key in ("N_PIXELS", "PIXEL_SIZE")]
    return Task(
        estimator,
        draw=lambda count: prior.sample((count,)),
        simulate=lambda *parameters: cryo_em_simulator(models, *parameters, *grid),
        fingerprints={"MODEL_FILE": f"{len(models)} models that hash to {digest}"},
    )


def image_settings(image: Entry) -> dict[str, Any]:
    image["AMP"].number(most=1)
    settings = image.table() | {
        "N_PIXELS": image["N_PIXELS"].count(),
        "PIXEL_SIZE": positive(image["PIXEL_SIZE"]),
        "SHIFT": image["SHIFT"].number(least=0),
        "AMP": positive(image["AMP"], _NOT_FINITE),
        "SNR": positive_range(image["SNR"], _NOT_FINITE),
        **{key: positive_range(image[key]) for key in ("SIGMA", "DEFOCUS", "B_FACTOR")},
    }
    if settings.get("ROTATIONS"):  # cryoSBI would ignore any other form without a word
        settings["ROTATIONS"] = image["ROTATIONS"].numbers(4)
    return settings


def network_settings(training: Entry) -> dict[str, Any]:
    if training["THETA_SCALE"].number() == 0:
        raise training["THETA_SCALE"].error("must not be 0: θ is divided by it")
    layers = training["NUM_HIDDEN_FLOW"]
    return training.table() | {
        "NUM_HIDDEN_FLOW": layers.count() if layers.number(least=0) else 0,
        **{key: training[key].count() for key in ("OUT_DIM", "NUM_TRANSFORM", "HIDDEN_DIM_FLOW")},
        **{key: training[key].number() for key in ("THETA_SHIFT", "THETA_SCALE")},
        **{key: training[key].text() for key in ("EMBEDDING", "MODEL")},
    }


def spelled_as_in(names: Collection[str], entry: Entry) -> str:
    """A name that matches none is left for cryoSBI to judge."""
    given = entry.text()
    matches = [name for name in names if spelling.word(name) == spelling.word(given)]
    if given in names or len(matches) != 1:
        return given
    logger.warning("%s", entry.error(f"is read as {matches[0]}; cryoSBI's loader needs it so"))
    return matches[0]


def read_models(entry: Entry) -> Tensor:
    path = Path(entry.text())
    try:
        with path.open("rb") as file:
            is_npy = file.read(6) == np.lib.format.MAGIC_PREFIX
        if is_npy:
            models = torch.from_numpy(np.load(path).astype(np.float32))
        else:
            models = torch.load(path, map_location="cpu", weights_only=True).detach().float()
    except OSError as error:
        where = "" if path.is_absolute() else f" (from {Path.cwd()})"
        raise entry.error(f"names {path}{where}: {error.strerror or error}") from None
    except Exception:
        raise entry.error(
            f"names {path}, which is not one whole .npy array or .pt tensor"
        ) from None
    if models.dim() != 3 or models.shape[1] != 3 or not models.numel():
        raise entry.error(f"names {path}, of shape {tuple(models.shape)}, not (models, 3, atoms)")
    if spoiled := (~models.isfinite()).flatten(1).any(1).nonzero().flatten().tolist():
        raise entry.error(f"names {path}, whose model {spoiled[0]} has a NaN or infinite value")
    return torch.as_tensor(models)
