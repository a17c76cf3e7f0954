"""The arguments that every `forward` shares with Transformers' models, and the recording of intermediate outputs."""

import inspect
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Method = TypeVar("Method", bound=Callable[..., Any])

OPTION_NAMES = (
    *("return_dict", "output_hidden_states", "output_attentions", "output_loss_terms"),
    *("interpolate_pos_encoding", "token_type_ids"),
)


@dataclass
class OutputRecorder:
    """Collects intermediate outputs. Of a layer that runs more than once, it keeps the first run."""

    hidden_states: bool
    attentions: bool
    tensors: dict[str, dict[Hashable, Tensor]] = field(default_factory=dict)

    def add(self, name: str, key: Hashable, tensor: Tensor) -> None:
        self.tensors.setdefault(name, {}).setdefault(key, tensor)

    def split_keys(self, name: str, prefix_name: str, num_keys: int) -> None:
        """Moves the first `num_keys` columns of the attention weights `name` to the output `prefix_name`."""
        for key, weights in self.tensors[name].items():
            if key not in self.tensors.get(prefix_name, ()):
                self.add(prefix_name, key, weights[..., :num_keys])
                self.tensors[name][key] = weights[..., num_keys:]

    def get_outputs(self) -> dict[str, tuple[Tensor, ...]]:
        outputs = {name: tuple(tensors.values()) for name, tensors in self.tensors.items()}
        for name in ("hidden_states", "attentions"):
            if found := outputs.get(name) or outputs.get(f"text_{name}") or outputs.get(f"image_{name}"):
                outputs[name] = found
        return outputs


ACTIVE_RECORDER: ContextVar[OutputRecorder | None] = ContextVar("recorder", default=None)


def get_recorder() -> OutputRecorder | None:
    return None if torch.compiler.is_compiling() else ACTIVE_RECORDER.get()


def get_attention_recorder() -> OutputRecorder | None:
    recorder = get_recorder()
    return recorder if recorder is not None and recorder.attentions else None


def record_hidden_states(name: str, index: int, states: Tensor) -> None:
    """Stores the `states` after `index` layers, if hidden states were requested."""
    if (recorder := get_recorder()) is not None and recorder.hidden_states:
        recorder.add(name, index, states)


@contextmanager
def recording(hidden_states: bool, attentions: bool) -> Iterator[OutputRecorder]:
    recorder = OutputRecorder(hidden_states, attentions)
    token = ACTIVE_RECORDER.set(recorder if hidden_states or attentions else None)
    try:
        yield recorder
    finally:
        ACTIVE_RECORDER.reset(token)


def pause_recording() -> AbstractContextManager[object]:
    return nullcontext() if get_recorder() is None else recording(hidden_states=False, attentions=False)


@torch.compiler.disable
def call_and_record(call: Callable[[], Any], hidden_states: bool, attentions: bool) -> Any:
    with recording(hidden_states, attentions) as recorder:
        output = call()
    for name, tensors in recorder.get_outputs().items():
        output[name] = tensors
    return output


def with_forward_options(method: Method) -> Method:
    """Adds these keyword arguments to a model's method that returns a `RecordedOutput`.

    - `return_dict=False` returns a tuple.
    - `output_hidden_states` and `output_attentions` fill the fields of `RecordedOutput`.
    - `output_loss_terms` adds `loss_terms` to an output that has a loss.
    - `interpolate_pos_encoding=False` raises on an image size other than `config.image_size`. By default, position
      embeddings are interpolated to any size.
    - `token_type_ids` is ignored. Transformers' pipelines pass it.
    """

    @wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        options = {name: kwargs.pop(name, None) for name in OPTION_NAMES}
        return_dict, hidden_states, attentions = (
            getattr(self.config, name) if options[name] is None else options[name]
            for name in ("return_dict", "output_hidden_states", "output_attentions")
        )
        if options["interpolate_pos_encoding"] is False:
            check_image_size(kwargs.get("pixel_values"), self.config.image_size)
        if hidden_states or attentions:
            output = call_and_record(lambda: method(self, *args, **kwargs), hidden_states, attentions)
        else:
            output = method(self, *args, **kwargs)
        if "loss_terms" in output and not options["output_loss_terms"]:  # `nn.DataParallel` gathers only tensors.
            output = type(output)(**{name: value for name, value in output.items() if name != "loss_terms"})
        return output if return_dict else output.to_tuple()

    wrapper.__signature__ = build_public_signature(method)  # type: ignore[attr-defined]
    return cast(Method, wrapper)


def build_public_signature(method: Callable[..., Any]) -> inspect.Signature:
    """Returns the signature that Transformers' `Trainer` and pipelines inspect."""
    signature, keyword_only = inspect.signature(method), inspect.Parameter.KEYWORD_ONLY
    parameters = dict(signature.parameters)
    parameters |= {name: inspect.Parameter(name, keyword_only, default=None) for name in OPTION_NAMES}
    # If a signature names `labels`, Trainer computes `eval_loss` only for batches that have them. Pre-training has a
    # loss without them too.
    if "return_loss" in parameters and "labels" in parameters:
        del parameters["labels"]
        parameters["kwargs"] = inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)
    return signature.replace(parameters=list(parameters.values()))


def check_image_size(pixel_values: Tensor | None, image_size: int) -> None:
    if pixel_values is not None and tuple(pixel_values.shape[-2:]) != (image_size, image_size):
        raise ValueError(
            f"pixel_values has size {tuple(pixel_values.shape[-2:])}, but config.image_size is {image_size} and "
            "interpolate_pos_encoding is False"
        )
