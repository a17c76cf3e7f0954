"""The gradient of a global batch, which is the same however the batch is divided into processes and micro-batches."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mapvl.modeling import MapvlPreTrainedModel, RetrievalPreTrainedModel
from mapvl.modeling.losses import sum_loss_terms
from mapvl.modeling.outputs import ContrastiveEmbeddings, LossCount, LossTerms
from mapvl.training.data.batch_encoder import Batch, BatchEncoder
from mapvl.training.engine.distributed import HostGroup
from mapvl.training.engine.global_batch import GlobalBatch, LocalBatch
from mapvl.training.engine.out_of_memory import OutOfMemoryGuard

# The weighted sum `loss`, and each term before weighting as `NAME_loss`.
Losses = dict[str, Tensor]


class TrainingModule(nn.Module):
    """Runs a model's stages on one micro-batch. It is the module that DDP and FSDP wrap.

    Args:
        samples_pairs: whether the task's loss has the four stages of `RetrievalPreTrainedModel`. Otherwise it is the
            loss of the model's `forward`.
    """

    def __init__(self, model: MapvlPreTrainedModel, samples_pairs: bool) -> None:
        super().__init__()
        self.model, self.samples_pairs = model, samples_pairs

    @property
    def retrieval_model(self) -> RetrievalPreTrainedModel:
        return cast(RetrievalPreTrainedModel, self.model)

    @property
    def has_contrastive_loss(self) -> bool:
        return self.samples_pairs and self.retrieval_model.has_contrastive_loss

    def activation_checkpointing_enable(self, **options: Any) -> None:
        cast(Any, self.model).activation_checkpointing_enable(**options)

    def forward(
        self, batch: Batch | None, pair_inputs: Batch | None = None, loss_ratios: dict[LossCount, float] | None = None
    ) -> tuple[list[Tensor], Losses]:
        """Returns the contrastive embeddings, and the losses within examples, each multiplied by its ratio.

        Args:
            batch: `None` computes nothing, which lets DDP synchronize the gradients that have accumulated.
            loss_ratios: `None` computes only the embeddings.
        """
        if batch is None:
            return [], {}
        batch = dict(batch)
        embeds: list[Tensor] = []
        terms: LossTerms = {}
        if self.samples_pairs:
            model = self.retrieval_model
            del batch["example_seeds"]  # `pair_inputs` has the seeds of the extra texts too.
            corrupted_inputs = batch.pop("corrupted_inputs", None)
            encoded = model.encode_batch(**batch)
            if model.has_contrastive_loss:
                embeds = [item for item in model.get_contrastive_embeds(encoded, corrupted_inputs) if item is not None]
            if pair_inputs is not None:
                pair_inputs = dict(pair_inputs)
                if extra_text_inputs := pair_inputs.pop("extra_text_inputs", None):
                    encoded = model.append_texts(encoded, **extra_text_inputs)
                terms, _ = model.compute_fusion_losses(encoded, **pair_inputs)
        else:
            if not self.model.config.has_pde:
                del batch["example_seeds"]
            terms = self.model(**batch, output_loss_terms=True, return_dict=True).loss_terms
        if loss_ratios is None or not terms:
            return embeds, {}
        losses = {f"{name}_loss": term.value * loss_ratios[term.count] for name, term in terms.items()}
        weighted = [term.weight * losses[f"{name}_loss"] for name, term in terms.items()]
        return embeds, losses | {"loss": sum(weighted[1:], weighted[0])}


class AttachParameters(torch.autograd.Function):
    """Adds parameters to a loss's graph with no gradient, so that DDP need not search for those that it lacks."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        ctx.num_parameters = len(parameters)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return gradients[0], *[None] * ctx.num_parameters


class GradientCache(NamedTuple):
    """The losses across the global batch, and their gradients with respect to its embeddings and the temperature."""

    logits: Tensor
    losses: Losses
    embedding_gradients: Sequence[Tensor]
    temperature_gradient: Tensor | None


@dataclass
class GradCacheStep:
    """Computes the gradient of a global batch by GradCache (Gao et al. 2021, arXiv:2101.06983).

    1. Embed every micro-batch without gradients, and gather the embeddings of all processes.
    2. Compute the contrastive losses on them, and cache the gradient with respect to each embedding.
    3. Run each micro-batch again, with the same dropout. Backpropagate its rows of the cache, together with its losses
       within examples. Those are means, so each is weighted by the micro-batch's ratio of the items.

    With one micro-batch on each process, step 3's forward pass also serves as step 1. A task without a contrastive
    loss has only step 3.

    Attributes:
        wrapped_module: `module` inside DDP, or `module` itself.
        synchronized_parameters: the parameters whose gradients DDP averages.
        max_resident_bytes: inputs up to this size are copied to the device once, and stay there for both passes.
    """

    module: TrainingModule
    wrapped_module: nn.Module
    accelerator: Accelerator
    batch_encoder: BatchEncoder
    host_group: HostGroup = field(default_factory=HostGroup)
    synchronized_parameters: Sequence[nn.Parameter] = ()
    max_resident_bytes: int = 0

    def needs_embedding_pass(self, batch: GlobalBatch) -> bool:
        return self.module.has_contrastive_loss and (len(batch.micro_batches) > 1 or batch.needs_logits)

    def backward(self, batch: GlobalBatch, overlap_communication: bool = True) -> Losses:
        """Accumulates the gradient in the parameters, and returns losses whose mean over the processes is the batch's.

        Args:
            overlap_communication: lets DDP average the gradients during the last backward pass. Otherwise it does so
                afterwards, which is slower, but lets every pass recover from running out of memory.
        """
        device, cache = self.accelerator.device, None
        if self.needs_embedding_pass(batch):
            if self.max_resident_bytes and batch.count_bytes() <= self.max_resident_bytes:
                batch = batch.map_tensors(lambda tensor: tensor.to(device, non_blocking=True))
            cache = self.build_gradient_cache(self.embed(batch), batch)
            batch = batch.sample_pairs(cache.logits) if batch.needs_logits else batch

        all_losses = []
        for micro_batch in batch.micro_batches:
            is_last, rows = micro_batch is batch.micro_batches[-1], micro_batch.rows
            with self.set_gradient_sync(is_last and overlap_communication):
                embeds, losses = self.forward(micro_batch)
                objective = losses["loss"] if losses else torch.zeros((), device=device, requires_grad=True)
                if embeds:
                    cache = cache or self.build_gradient_cache([embeds], batch)
                    for values, gradient in zip(embeds, cache.embedding_gradients, strict=True):
                        objective = objective + (values[: len(rows)] * gradient[rows.start : rows.stop]).sum()
                if is_last and cache and cache.temperature_gradient is not None:
                    objective = objective + self.get_temperature() * cache.temperature_gradient
                self.backpropagate(objective, is_last and overlap_communication)
            all_losses.append({name: value.detach() for name, value in losses.items()})

        if batch.micro_batches and self.synchronized_parameters and not overlap_communication:
            with self.set_gradient_sync(True):
                self.wrapped_module(None)
                self.backpropagate(torch.zeros((), device=device), True)
        return sum_losses([*all_losses, cache.losses] if cache else all_losses)

    @torch.no_grad()
    def compute_losses(self, batch: GlobalBatch) -> Losses:
        """Returns the losses of `backward`, without gradients."""
        if batch.needs_logits and self.module.has_contrastive_loss:
            batch = batch.sample_pairs(self.build_gradient_cache(self.embed(batch), batch).logits)
        outputs = [self.forward(micro_batch) for micro_batch in batch.micro_batches]
        all_losses = [losses for _, losses in outputs]
        if outputs and self.module.has_contrastive_loss:
            all_losses.append(self.build_gradient_cache([embeds for embeds, _ in outputs], batch).losses)
        return sum_losses(all_losses)

    @torch.no_grad()
    def embed(self, batch: GlobalBatch) -> list[list[Tensor]]:
        """Step 1: returns the contrastive embeddings of each micro-batch."""
        return [self.forward(micro_batch, with_losses=False)[0] for micro_batch in batch.micro_batches]

    @torch.enable_grad()
    def build_gradient_cache(self, embeds: Sequence[list[Tensor]], batch: GlobalBatch) -> GradientCache:
        """Step 2. `embeds` are those of this process's micro-batches."""
        assert batch.pair_sampler is not None
        gathered = []
        for tensors in zip(*embeds, strict=True):
            values = tensors[0].new_zeros(batch.num_examples, *tensors[0].shape[1:], dtype=torch.float32)
            for tensor, micro_batch in zip(tensors, batch.micro_batches, strict=True):
                values[micro_batch.rows.start : micro_batch.rows.stop] = tensor.detach()[: len(micro_batch.rows)]
            gathered.append(values)
        if self.host_group.size > 1:
            with OutOfMemoryGuard(self.host_group).collective_section():
                for values in gathered:
                    dist.all_reduce(values)

        inputs = [values.requires_grad_() for values in gathered]
        positive_pair_mask = batch.pair_sampler.build_positive_pair_mask(self.accelerator.device)
        model, temperature = self.module.retrieval_model, self.get_temperature()
        logits, terms = model.compute_contrastive_losses(ContrastiveEmbeddings(*inputs), positive_pair_mask)
        loss = sum_loss_terms(terms)
        gradients = torch.autograd.grad(
            loss, [*inputs, temperature] if temperature.requires_grad else inputs, materialize_grads=True
        )
        losses = {f"{name}_loss": term.value.detach() for name, term in terms.items()} | {"loss": loss.detach()}
        # The processes' gradients are averaged. Each has only its own embeddings, but the temperature's full gradient.
        embedding_gradients = [self.host_group.size * gradient for gradient in gradients[: len(inputs)]]
        temperature_gradient = gradients[-1] if temperature.requires_grad else None
        return GradientCache(logits.detach(), losses, embedding_gradients, temperature_gradient)

    def forward(self, micro_batch: LocalBatch, with_losses: bool = True) -> tuple[list[Tensor], Losses]:
        device, move_to_device = self.accelerator.device, self.batch_encoder.move_to_device
        seed_generators(micro_batch.seed, device)
        pair_inputs = loss_ratios = None
        if with_losses:
            pair_inputs = micro_batch.pair_inputs and move_to_device(micro_batch.pair_inputs, device)
            # The processes' losses are averaged, and their ratios must add up.
            loss_ratios = {count: self.host_group.size * ratio for count, ratio in micro_batch.loss_ratios.items()}
        batch = move_to_device(micro_batch.batch, device)
        with self.accelerator.autocast():
            return self.wrapped_module(batch, pair_inputs, loss_ratios)

    def backpropagate(self, objective: Tensor, synchronize: bool) -> None:
        if synchronize and self.synchronized_parameters:
            objective = AttachParameters.apply(objective, *self.synchronized_parameters)
        self.accelerator.backward(objective)

    def set_gradient_sync(self, enabled: bool) -> AbstractContextManager[object]:
        """Under FSDP every pass synchronizes, because accumulating would keep the unsharded gradients in memory."""
        if not isinstance(self.wrapped_module, DistributedDataParallel):
            return nullcontext()
        return OutOfMemoryGuard(self.host_group).collective_section() if enabled else self.wrapped_module.no_sync()

    def get_temperature(self) -> nn.Parameter:
        return self.module.retrieval_model.base_model.temperature.log_value


def sum_losses(all_losses: Sequence[Losses]) -> Losses:
    """Adds the losses of equal name."""
    names = dict.fromkeys(name for losses in all_losses for name in losses)
    return {
        name: torch.stack([losses[name].float() for losses in all_losses if name in losses]).sum() for name in names
    }


def seed_generators(seed: int, device: torch.device) -> None:
    """Seeds the CPU and `device`. `torch.manual_seed` also queues a call for each backend that is not in use."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
