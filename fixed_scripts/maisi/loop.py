"""From the configuration to the last epoch."""

import functools
import hashlib
import json
import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from fixed_scripts.common import progress, rng
from fixed_scripts.common.checkpoints import Checkpoints
from fixed_scripts.common.errors import InputError
from fixed_scripts.common.ranks import Ranks
from fixed_scripts.common.recovery import DEFAULT_INTERVAL, Export, Recovery
from fixed_scripts.maisi import config as configuration
from fixed_scripts.maisi import latents, model_file
from fixed_scripts.maisi.batches import Batches
from fixed_scripts.maisi.config import Config
from fixed_scripts.maisi.training import Training, build_scheduler, build_unet

logger = logging.getLogger("training")


@dataclass(frozen=True)
class Options:
    amp: bool = True
    seed: int = 0
    skip_missing: bool = False
    checkpoint_seconds: float = DEFAULT_INTERVAL
    eager: bool = False


def train(files: Sequence[Path], options: Options, ranks: Ranks) -> None:
    config = configuration.load(files, on_gpu=ranks.device.type == "cuda")
    if config.model_file.is_dir():
        raise InputError(f"{config.model_file} (`model_filename`) is a folder")
    rng.seed(options.seed)
    unet, layout = build_unet(config)
    scheduler = build_scheduler(config)
    names = latents.find(config, skip_missing=options.skip_missing)
    paths = [config.embeddings / name for name in names]

    folder = config.model_file.with_name(f"{config.model_file.name}.checkpoints")
    checkpoints = Checkpoints(folder, _identity(config, options, names, ranks))
    with Recovery(checkpoints, ranks, options.checkpoint_seconds) as recovery:
        fresh = not recovery.resuming
        if fresh and config.pretrained:
            model_file.load_weights(config.pretrained, unet)
            logger.info("starting from the weights in %s", config.pretrained)
        logger.info("checking %d embeddings", len(paths))
        latents.check_all(paths, layout, config.batch_size, ranks, read_voxels=fresh)

        batches = Batches(paths, layout, config, ranks, options.seed)
        steps = config.epochs * batches.steps_per_epoch
        training = Training(
            unet, scheduler, ranks, lr=config.lr, steps=steps, amp=options.amp, eager=options.eager
        )
        if fresh:
            training.calibrate(batches.at(0))
        rng.seed(options.seed * ranks.size + ranks.rank + 1)  # each rank draws its own noise
        recovery.begin(training)
        logger.info(
            "%d rank(s) on %s in %s, at step %d of %d; scale_factor %.6g",
            ranks.size,
            ranks.device.type,
            "mixed precision" if training.amp else "float32",
            training.step,
            steps,
            training.scale_factor,
        )

        if training.step == steps and not ranks.first(config.model_file.exists):
            export: Export | None = _exporter(config, training, config.epochs)
            recovery.after_step(training, export=export, last=True)
        with (
            closing(batches.between(training.step, steps)) as stream,
            progress.showing(steps, training.step, enabled=ranks.rank == 0) as report,
        ):
            for batch in stream:
                loss = training.take_step(batch)
                report(training.step, functools.partial(_describe, training, batches, loss))
                epoch, position = divmod(training.step, batches.steps_per_epoch)
                export = None
                if position == 0:
                    training.end_epoch(batches.steps_per_epoch)
                    logger.info("epoch %d average loss: %.4f.", epoch, training.epoch_loss)
                    export = _exporter(config, training, epoch)
                recovery.after_step(training, export=export, last=training.step == steps)
    logger.info("training is complete: %s", config.model_file)


def _exporter(config: Config, training: Training, epoch: int) -> Export:
    timesteps = training.scheduler.num_train_timesteps
    return functools.partial(model_file.write, config.model_file, epoch=epoch, timesteps=timesteps)


def _describe(training: Training, batches: Batches, loss: Tensor) -> str:
    epoch, position = divmod(training.step - 1, batches.steps_per_epoch)
    return (
        f"epoch {epoch + 1}, iter {position + 1}/{batches.steps_per_epoch}, "
        f"loss: {loss.item():.4f}, lr: {training.lr_schedule.get_last_lr()[0]:.3g}"
    )


def _identity(config: Config, options: Options, names: list[str], ranks: Ranks) -> dict[str, Any]:
    """Under the names that users know. Folders are left out, so a run can move with its data."""
    digest = hashlib.sha256(json.dumps(names).encode()).hexdigest()[:16]
    identity = {
        "device": ranks.device.type,
        "world_size": ranks.size,
        "--no_amp": not options.amp,
        "--seed": options.seed,
        "json_data_list": f"{len(names)} embeddings, whose names hash to {digest}",
        "existing_ckpt_filepath": config.pretrained and config.pretrained.name,
        "diffusion_unet_train": {
            "batch_size": config.batch_size,
            "lr": config.lr,
            "n_epochs": config.epochs,
        },
        "diffusion_unet_def": config.unet.arguments() | {"use_flash_attention": None},
        "noise_scheduler": config.scheduler.arguments(),
    }
    # A bundle expression can give any object, and a checkpoint holds plain data only.
    return dict(json.loads(json.dumps(identity, default=lambda value: type(value).__name__)))
