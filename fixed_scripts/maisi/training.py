"""The diffusion model, its optimizer and one step of training."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from monai.apps.generation.maisi.networks.diffusion_model_unet_maisi import DiffusionModelUNetMaisi
from monai.networks.schedulers.ddpm import DDPMScheduler
from monai.networks.schedulers.rectified_flow import RFlowScheduler
from torch import Tensor, nn

from fixed_scripts.common import gradients, graph_runner, triton_support
from fixed_scripts.common.errors import TrainingError
from fixed_scripts.common.ranks import Ranks
from fixed_scripts.maisi import group_norm
from fixed_scripts.maisi.config import Config
from fixed_scripts.maisi.latents import LABELS, Layout, Sample
from fixed_scripts.maisi.modalities import CT, Modalities

MAX_GRAPHS = 16
# Larger batches keep the GPU busy by themselves, and have no memory to spare for a graph.
MAX_GRAPHED_ELEMENTS = 2 * 4 * 64**3
_CONDITIONS = {"spacing": 3, "top_region_index": 4, "bottom_region_index": 4}
_PREDICTIONS = ("epsilon", "sample", "v_prediction")


def build_unet(config: Config, *, read_modalities: bool = True) -> tuple[nn.Module, Layout]:
    unet = config.unet.build()
    if not all(hasattr(unet, f"include_{key}_input") for key in _CONDITIONS):
        raise config.unet.entry["_target_"].error("must be a DiffusionModelUNetMaisi")
    if unet.out_channels != unet.in_channels:
        raise config.unet.entry["out_channels"].error("must equal `in_channels`")
    if unet.num_class_embeds is not None and unet.num_class_embeds <= CT:
        raise config.unet.entry["num_class_embeds"].error(f"must be above {CT}, CT's id")
    labelled, mapping = read_modalities and unet.num_class_embeds is not None, None
    if labelled and config.modality_mapping:
        mapping = Modalities.load(config.modality_mapping, unet.num_class_embeds)
    layout = Layout(
        dimensions=next(unet.conv_in.parameters()).dim() - 2,
        channels=unet.in_channels,
        multiple_of=2 ** (len(unet.block_out_channels) - 1),
        conditions={k: n for k, n in _CONDITIONS.items() if getattr(unet, f"include_{k}_input")},
        mapping=mapping,
        only_ct=labelled and not mapping,
    )
    return unet, layout


def build_scheduler(config: Config) -> Any:
    scheduler = config.scheduler.build()
    if getattr(scheduler, "prediction_type", None) not in _PREDICTIONS:
        raise config.scheduler.entry.error(f"must predict one of {', '.join(_PREDICTIONS)}")
    if scheduler.num_train_timesteps < 1:
        raise config.scheduler.entry["num_train_timesteps"].error("must be at least 1")
    return scheduler


def target(scheduler: Any, latents: Tensor, noise: Tensor, timesteps: Tensor) -> Tensor:
    if scheduler.prediction_type != "v_prediction":
        return noise if scheduler.prediction_type == "epsilon" else latents
    if isinstance(scheduler, RFlowScheduler):
        return latents - noise
    # DDPM's sampler means another thing by velocity than rectified flow's does.
    return DDPMScheduler.get_velocity(scheduler, latents, noise, timesteps)


class Training:
    def __init__(
        self,
        unet: nn.Module,
        scheduler: Any,
        ranks: Ranks,
        *,
        lr: float,
        steps: int,
        amp: bool,
        eager: bool = False,
    ) -> None:
        self.device = ranks.device
        on_gpu = self.device.type == "cuda"
        self.unet = unet.to(self.device).train()
        self.scheduler = scheduler
        self.amp = amp and on_gpu
        # Fused, Adam skips an overflowed step on the device, so the host never waits for it.
        self.optimizer = torch.optim.Adam(unet.parameters(), lr=lr, fused=on_gpu or None)
        self.lr_schedule = torch.optim.lr_scheduler.PolynomialLR(self.optimizer, steps, power=2.0)
        self.scaler = torch.amp.GradScaler("cuda", enabled=self.amp)
        self.scale_factor = torch.ones((), device=self.device)
        self.step = 0
        self.epoch_loss = math.nan

        self._ranks = ranks
        self._loss_sum = torch.zeros((), dtype=torch.float64, device=self.device)
        self._weights: list[Tensor] = list(self.unet.parameters())
        ranks.broadcast(self._weights)
        self._gradients = gradients.attach_flat(self._weights)
        self._differentiate: Callable[..., Tensor] = self._forward_and_backward
        if graph_runner.is_supported(self.device) and not eager:
            is_monais = type(unet) is DiffusionModelUNetMaisi  # a subclass may have other layers
            if self.amp and is_monais and triton_support.is_usable(self.device):
                from fixed_scripts.maisi import channels_last

                channels_last.speed_up(self.unet)
            else:
                group_norm.speed_up(self.unet)
            # Launched one by one, the UNet's kernels starve the GPU.
            self._differentiate = graph_runner.GraphRunner(
                self._forward_and_backward,
                self.device,
                warm_ups=1,
                max_shapes=MAX_GRAPHS,
                max_elements=MAX_GRAPHED_ELEMENTS,
                idempotent=True,
            )

    def calibrate(self, batch: Sample) -> None:
        """Latents are scaled to unit deviation, as judged by each rank's first batch."""
        factors = self._ranks.gather(float(1 / batch["image"].std()))
        if not all(map(math.isfinite, factors)):
            raise TrainingError("the first batch of embeddings is constant, so it gives no scale")
        self.scale_factor.fill_(sum(factors) / len(factors))

    def reschedule(self, lr: float, steps: int) -> bool:
        """Goes on at the rate of a run begun with these two. False if this is such a run."""
        schedule, (group,) = self.lr_schedule, self.optimizer.param_groups
        if (schedule.base_lrs, schedule.total_iters) == ([lr], steps):
            return False
        # torch derives each rate from the one before, which is 0 in a finished run.
        group.update(initial_lr=lr, lr=lr * (1 - self.step / steps) ** schedule.power)
        changed = {"base_lrs": [lr], "total_iters": steps, "_last_lr": [group["lr"]]}
        schedule.load_state_dict(schedule.state_dict() | changed)
        return True

    def take_step(self, batch: Sample) -> Tensor:
        on_device = {key: value.to(self.device, non_blocking=True) for key, value in batch.items()}
        latents = on_device.pop("image") * self.scale_factor
        labels = on_device.pop(LABELS, None)
        conditions = {f"{key}_tensor": value for key, value in on_device.items()}
        if self.unet.num_class_embeds is not None:
            if labels is None:
                labels = torch.full((len(latents),), CT, device=self.device)
            conditions[LABELS] = labels

        noise = torch.randn_like(latents)
        if isinstance(self.scheduler, RFlowScheduler):
            timesteps = self.scheduler.sample_timesteps(latents)
        else:
            count = self.scheduler.num_train_timesteps
            timesteps = torch.randint(count, (len(latents),), device=self.device)
        noisy = self.scheduler.add_noise(original_samples=latents, noise=noise, timesteps=timesteps)
        expected = target(self.scheduler, latents, noise, timesteps)
        loss = self._differentiate(x=noisy, timesteps=timesteps, expected=expected, **conditions)

        # Not DistributedDataParallel, whose hooks a graph would not call.
        if self._ranks.size > 1:
            dist.all_reduce(self._gradients)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.lr_schedule.step()
        self.step += 1
        self._loss_sum += loss
        return loss

    def _forward_and_backward(self, expected: Tensor, **arguments: Tensor) -> Tensor:
        with torch.autocast("cuda", enabled=self.amp, cache_enabled=False):
            predicted = self.unet(**arguments)
        loss = nn.functional.l1_loss(predicted.float(), expected)
        share = self.scaler.scale(loss / self._ranks.size)
        # The attention blocks own projections that some configurations never use.
        found: Any = torch.autograd.grad(share, self._weights, allow_unused=True)
        used = [index for index, gradient in enumerate(found) if gradient is not None]
        targets: list[Any] = [self._weights[index].grad for index in used]
        torch._foreach_copy_(targets, [found[index] for index in used])
        return loss.detach()

    def end_epoch(self, steps: int) -> None:
        sums = self._ranks.gather(self._loss_sum.item())
        self.epoch_loss = sum(sums) / len(sums) / steps
        self._loss_sum.zero_()

    def state_dict(self) -> dict[str, Any]:
        self._refuse_if_diverged()
        return {
            "step": self.step,
            "unet": self.unet.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "lr_schedule": self.lr_schedule.state_dict(),
            "scaler": self.scaler.state_dict(),
            "scale_factor": self.scale_factor,
            "epoch_loss": self.epoch_loss,
            "loss_sums": self._ranks.gather(self._loss_sum.item()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self.unet.load_state_dict(state["unet"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.lr_schedule.load_state_dict(state["lr_schedule"])
        self.scaler.load_state_dict(state["scaler"])
        self.scale_factor.copy_(state["scale_factor"])
        self.epoch_loss = state["epoch_loss"]
        self._loss_sum.fill_(state["loss_sums"][self._ranks.rank])

    def _refuse_if_diverged(self) -> None:
        """A ruined state must not push the good checkpoints out."""
        weights = [parameter.detach() for parameter in self.unet.parameters()]
        if not torch.stack(torch._foreach_norm(weights)).isfinite().all():
            problem = "the weights are no longer finite; lower `lr`"
        elif self.scaler.get_scale() < 2**-16:
            problem = "every step overflows in float16; lower `lr`, or pass --no_amp"
        else:
            return
        raise TrainingError(f"by step {self.step}, {problem}. This state was not saved.")
