"""From the flags to the finished model."""

import dataclasses
import json
import logging
import math
import signal
import sys
from argparse import Namespace
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist
import transformers

from fixed_scripts.common import rng
from fixed_scripts.common.checkpoints import Checkpoints
from fixed_scripts.common.errors import InputError
from fixed_scripts.common.ranks import Ranks
from fixed_scripts.common.recovery import Signals
from fixed_scripts.mlm import arguments, corpus, demo, models
from fixed_scripts.mlm.batches import Examples, Masker
from fixed_scripts.mlm.folders import Folders, check_named
from fixed_scripts.mlm.tokenizing import Reading
from fixed_scripts.mlm.trainer import SafeTrainer
from fixed_scripts.mlm.vocabulary import Vocabulary

logger = logging.getLogger("training")

# Those that change the weights. Each release of transformers lacks some of them.
_FIXED_FLAGS = """
    adam_beta1 adam_beta2 adam_epsilon bf16 data_seed dataloader_drop_last fp16 fsdp
    gradient_accumulation_steps label_smoothing_factor learning_rate lr_scheduler_kwargs
    lr_scheduler_type max_grad_norm max_steps mlm_probability neftune_noise_alpha num_train_epochs
    optim optim_args per_device_train_batch_size seed warmup_ratio warmup_steps weight_decay
"""


def train(options: Namespace, ranks: Ranks) -> None:
    with ExitStack() as stack:
        signals = Signals()
        signals.listen(signal.SIGUSR1, stack)
        ranks = _with_timeouts(ranks, options.ddp_timeout)
        if options.demo:
            ranks.first(demo.make)
        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        # First, so that ZeRO-3 shards the model as it is made.
        args = arguments.for_trainer(options, ranks)
        _check_metric(args.metric_for_best_model)
        output = Path(args.output_dir)
        rng.seed(args.seed)
        model, vocabulary = models.load(options)
        transformers.logging.disable_progress_bar()
        length = models.sequence_length(model, vocabulary, options.max_seq_length)

        ranks.first(lambda: stack.enter_context(Checkpoints(output, {}).claimed()))
        training, validation = _examples(options, args, ranks, vocabulary, length)
        identity = _identity(options, args, ranks, model, training)
        folders = Folders(output, identity, options.save_total_limit)
        checkpoint = ranks.first(lambda: _find_start(folders, options.resume_from_checkpoint))

        trainer = SafeTrainer(
            folders=folders,
            ranks=ranks,
            signals=signals,
            interval=options.checkpoint_seconds,
            model=model,
            args=args,
            train_dataset=training,
            eval_dataset=validation,
            data_collator=Masker(
                vocabulary, options.mlm_probability, length * options.pad_to_max_length
            ),
            tokenizer=vocabulary.tokenizer,
        )
        if metrics := trainer.finish(checkpoint):
            trainer.save_metrics("train", metrics, combined=False)
        if validation:
            metrics = trainer.evaluate()
            metrics["perplexity"] = math.exp(min(metrics["eval_loss"], 700))
            trainer.save_metrics("eval", metrics, combined=False)
    logger.info("training is complete: %s", output)


def _check_metric(name: str | None) -> None:
    """Trainer would miss it only at the first evaluation, and again after each restart."""
    if name and name.removeprefix("eval_") != "loss":
        raise InputError(f"--metric_for_best_model {name}: evaluation gives only `loss`")


def _with_timeouts(ranks: Ranks, seconds: int) -> Ranks:
    if ranks.size == 1:
        return ranks
    # The group was made before Trainer, which would have applied --ddp_timeout.
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds))
    # The others wait while rank 0 tokenizes, which can take hours.
    patient = dist.new_group(backend="gloo", timeout=timedelta(days=7))
    return dataclasses.replace(ranks, host_group=patient)


def _examples(
    options: Namespace, args: Any, ranks: Ranks, vocabulary: Vocabulary, length: int
) -> tuple[Examples, Examples | None]:
    reading = Reading(
        length, options.file_format, options.text_column, options.line_by_line, options.kmer
    )

    def prepare(name: str, path: Path) -> Examples:
        folder = Path(args.output_dir, "_tokens", name)
        workers = options.preprocessing_num_workers
        made = ranks.first(
            lambda: corpus.prepare(path, folder, vocabulary, reading, workers=workers)
        )
        assert made
        if not folder.is_dir():
            raise InputError(f"{folder} is not there; every rank must see the output folder")
        seed = args.seed if args.data_seed is None else args.data_seed
        return Examples(made, range(made.count), seed)

    training, validation = prepare("train", options.train_file), None
    if options.validation_file:
        validation = prepare("validation", options.validation_file)
    elif args.do_eval or getattr(args, "eval_on_start", False):
        held = math.ceil(len(training) * options.validation_split_percentage / 100)
        if not 0 < held < len(training):
            raise InputError(
                f"--validation_split_percentage {options.validation_split_percentage:g} cannot "
                f"divide {len(training)} example(s); give a --validation_file"
            )
        validation = dataclasses.replace(training, indices=range(held))
        training.indices = training.indices[held:]
    if validation:
        validation.indices = validation.indices[: options.max_eval_samples]
    training.indices = training.indices[: options.max_train_samples]
    training.order = arguments.order(options)

    step_size = args.train_batch_size * args.gradient_accumulation_steps * ranks.size
    if args.dataloader_drop_last and len(training) < step_size:
        raise InputError(
            f"--dataloader_drop_last leaves nothing: a step takes {step_size} examples, and "
            f"there are {len(training)}"
        )
    batch_size = args.eval_batch_size * ranks.size
    if args.dataloader_drop_last and validation and len(validation) < batch_size:
        raise InputError(
            f"--dataloader_drop_last leaves nothing to evaluate: a batch takes {batch_size} "
            f"examples, and there are {len(validation)}; lower --per_device_eval_batch_size"
        )
    return training, validation


def _find_start(folders: Folders, named: str | None) -> Path | None:
    """The run's own checkpoints come first, so that the same command never goes back."""
    folders.clear_staging()
    checkpoint = folders.newest_good()
    if not checkpoint and any(
        any(folders.output.glob(name)) for name in ("model*.safetensors", "pytorch_model*.bin")
    ):
        raise InputError(
            f"{folders.output} holds a model but no checkpoint, and training would overwrite it; "
            "use another --output_dir"
        )
    if named and named.lower() not in ("true", "false"):
        if not checkpoint:
            check_named(checkpoint := Path(named))
        elif checkpoint.resolve() != Path(named).resolve():
            logger.warning("not using %s: this run has checkpoints of its own", named)
    if checkpoint:
        logger.info("resuming from %s", checkpoint)
    return checkpoint


def _identity(
    options: Namespace, args: Any, ranks: Ranks, model: Any, training: Examples
) -> dict[str, Any]:
    """Under the names that users know. Folders are left out, so a run can move with its data."""
    config = model.config.to_diff_dict()
    for key in ("_name_or_path", "architectures", "transformers_version"):
        config.pop(key, None)
    identity = {
        "device": ranks.device.type,
        "world_size": ranks.size,
        "gpus_per_rank": args.n_gpu if ranks.device.type == "cuda" else 0,
        **{f"--{name}": getattr(options, name, None) for name in _FIXED_FLAGS.split()},
        "--deepspeed": args.deepspeed,
        "--model_name_or_path": Path(options.model_name_or_path or "").name,
        "--train_sampling_strategy": training.order,
        "config": config,
        "--train_file": training.corpus.describe(),
        "examples": f"{training.indices.start} to {training.indices.stop}",
    }
    return dict(json.loads(json.dumps(identity, default=str)))
