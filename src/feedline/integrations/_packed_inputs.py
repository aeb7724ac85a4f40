"""Turns a packed batch into the inputs under which a transformers model treats each document as if it were alone.

Models differ in what keeps documents apart: positions that start again, a mask, or the bounds that flash attention
takes. So each way is tried on a small pack, and the first is kept under which the model computes what it does alone.
"""

import inspect
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers import masking_utils

from feedline._checks import listed
from feedline.dataset.labels import refuse_shifted_labels
from feedline.dataset.pack.documents import POSITIONS, SEGMENTS, TOKENS
from feedline.dataset.pad import IGNORED_LABEL
from feedline.dataset.stage import VALID
from feedline.errors import ConfigError

_USE_PAD = "Give it one document in each row: use ds.pad() in place of ds.pack()."

# The trial pack has two rows, each of three documents and then padding. The odd sizes are unlike a model's own.
_ROWS, _PER_ROW, _LENGTH, _PADDING = 2, 3, 7, 2
_DOCUMENTS, _FILLED = _ROWS * _PER_ROW, _PER_ROW * _LENGTH
_LARGEST_SAVED_BUFFER = 1 << 20  # larger ones are weights or tables, which a forward pass does not change

_Place = tuple[str, int, int | str]  # a module, the number of the call to it, and one of its arguments
_OUTPUT: _Place = ("the logits", 0, 0)

# The functions with which transformers makes the mask for each type of layer.
_MASKS = {
    "bidirectional": {
        "full_attention": "create_bidirectional_mask",
        "sliding_attention": "create_bidirectional_sliding_window_mask",
    },
    "causal": {
        "full_attention": "create_causal_mask",
        "sliding_attention": "create_sliding_window_causal_mask",
        "chunked_attention": "create_chunked_causal_mask",
    },
}


@dataclass(frozen=True)
class _Method:
    """What a model needs in order to keep documents apart."""

    mask: str | None = None  # a key of _MASKS, for a model that makes no such mask from the positions itself
    padding_idx: int | None = None  # for a model that numbers positions from after this token's id, as RoBERTa does
    shifts_labels: bool = False


_methods: weakref.WeakKeyDictionary[nn.Module, dict[str, _Method]] = weakref.WeakKeyDictionary()


def packed_inputs(model: nn.Module, batch: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keyword arguments that give each document of a packed batch the logits and loss that it has alone.

    The first call for a model and attention implementation runs the model on a few tokens, to learn what it needs.
    If the model's weights are sharded, every rank must make that call.

    That check compares what each module receives, so it finds a leak even in bfloat16. It leaves weights, gradients,
    buffers, modes and random generators as they were, and compiles nothing.

    The result has positions as the model numbers them, `use_cache=False`, flash attention's bounds, and a mask if the
    model needs one. Sliding windows and chunks are counted within each document. Padding and filler rows get the label
    -100, and so does a document's first token if the model shifts its labels. The logits have the batch's shape, and
    those of padding are finite and mean nothing. A mixture of experts' load-balancing loss is one figure for all of a
    batch's tokens, padding included.

    Args:
        model: A transformers model, which may be wrapped by DDP, FSDP, `torch.compile` or PEFT.
        batch: Rows of `ds.pack`, as arrays or tensors. It is not changed. Columns that the model does not name are
            left out of the result, and the others are moved to the model's device.

    Raises:
        ConfigError: The model cannot keep documents apart, or it shifts labels that are shifted already.

    Examples:
        ```python
        for batch in fl.Loader(packs.map_batches(fl.transforms.CausalLM()), batch_size=8):
            loss = model(**packed_inputs(model, batch)).loss
        ```
    """
    subject = _Model(model)
    tokens, starts, real = _read_pack(batch)
    subject.check_row_length(tokens.shape[1])
    known = _methods.setdefault(subject.module, {})
    if subject.attention not in known:
        known[subject.attention] = _find_method(subject)
    method, device = known[subject.attention], subject.device(tokens.device)

    inputs = subject.inputs(method, tokens, starts, real)
    for name, values in batch.items():
        if name in subject.parameters and name not in (*inputs, "attention_mask"):
            inputs[name] = _tensor(values, device) if isinstance(values, np.ndarray | Tensor) else values
    learnt = real & _tensor(batch[VALID], real.device).bool()[:, None] if VALID in batch else real
    if "labels" in batch:
        labels = _per_token(batch, "labels", tokens)
        if method.shifts_labels:
            refuse_shifted_labels(tokens, labels, ~starts & real)
        # A model that shifts would predict a document's first token from the end of the document before it.
        inputs["labels"] = labels.where(learnt & ~starts if method.shifts_labels else learnt, IGNORED_LABEL).to(device)
    if "shift_labels" in batch:
        labels = _per_token(batch, "shift_labels", tokens)
        inputs["shift_labels"] = labels.where(learnt & ~starts.roll(-1, 1), IGNORED_LABEL).to(device)
    return inputs


def transformers_model_in(model: nn.Module) -> Any:
    """Returns the outermost transformers model inside any wrappers, or None if there is none."""
    return next((module for module in model.modules() if isinstance(module, transformers.PreTrainedModel)), None)


# Reading a batch


def _read_pack(batch: Mapping[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the tokens, where a document or a run of padding starts, and which tokens are not padding."""
    if TOKENS not in batch or not (SEGMENTS in batch or POSITIONS in batch):
        raise ConfigError(
            f"A packed batch needs {TOKENS!r}, and {SEGMENTS!r} to tell its documents apart, but this one has "
            f"{listed(batch)}. Make it with ds.pack(length), and keep those columns in any map that follows."
        )
    tokens = _tensor(batch[TOKENS]).long()
    if tokens.ndim != 2:
        raise ConfigError(f"{TOKENS!r} must have the shape (rows, length), not {tuple(tokens.shape)}. Pass a batch.")
    if SEGMENTS in batch:
        segments = _per_token(batch, SEGMENTS, tokens)
        starts, real = segments != segments.roll(1, 1), segments != 0
    else:
        starts = _per_token(batch, POSITIONS, tokens) == 0
        real = torch.ones_like(starts)
    starts[:, 0] = True
    if batch.get("attention_mask") is not None:
        mask = _tensor(batch["attention_mask"], tokens.device)
        if mask.shape != tokens.shape or (SEGMENTS in batch and (real & (mask == 0)).any()):
            raise ConfigError(
                "This packed batch has an 'attention_mask' that does more than mark its padding, and the model cannot "
                "take it together with the documents' bounds. Leave it out."
            )
        real &= mask != 0
    return tokens, starts, real


def _per_token(batch: Mapping[str, Any], name: str, tokens: Tensor) -> Tensor:
    values = _tensor(batch[name], tokens.device)
    if values.shape != tokens.shape:
        raise ConfigError(
            f"In a pack, {name!r} needs one value for each token, but it has the shape {tuple(values.shape)} and "
            f"{TOKENS!r} has {tuple(tokens.shape)}. For one for each document, use ds.pad() in place of ds.pack()."
        )
    return values if values.is_floating_point() else values.long()


def _tensor(values: Any, device: torch.device | None = None) -> Tensor:
    if not isinstance(values, Tensor):
        array = np.asarray(values)
        values = torch.from_numpy(array.astype(np.int64 if array.dtype.kind in "iu" else array.dtype))
    return torch.as_tensor(values, device=device)


def _count_within(counted: Tensor, starts: Tensor) -> Tensor:
    """Returns, for each token, how many of its document's tokens up to and including it are marked in `counted`."""
    total = counted.cumsum(1)
    return total - ((total - counted.long()) * starts).cummax(1).values


# Making a model's inputs


class _Model:
    """A transformers model as seen through its wrappers."""

    def __init__(self, model: nn.Module) -> None:
        self._splits_batches = False
        # These wrappers change nothing that is computed, and calling DDP would wait for the other ranks.
        while isinstance(model, nn.Module):
            self._splits_batches |= isinstance(model, nn.DataParallel)
            is_parallel = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
            name = "module" if is_parallel or type(model).__name__ == "DeepSpeedEngine" else "_orig_mod"
            if (wrapped := model._modules.get(name)) is None:
                break
            model = wrapped
        self.module, self.inner = model, transformers_model_in(model) if isinstance(model, nn.Module) else None
        if self.inner is None:
            raise ConfigError(
                f"packed_inputs(model, batch) needs a transformers model, not a {type(model).__name__}. "
                f"A model of your own can make its mask from {SEGMENTS!r}."
            )
        self.config = self.inner.config.get_text_config()
        self.attention: str = self.config._attn_implementation or "eager"
        self.parameters, self._takes_any = _parameters_of(model)
        if self._takes_any:
            inner_parameters, self._takes_any = _parameters_of(self.inner)
            self.parameters |= inner_parameters
        # With a cache, a model takes no notice of positions that start again.
        has_cache = "use_cache" in self.parameters or (self._takes_any and hasattr(self.config, "use_cache"))
        self.without_cache = {"use_cache": False} if has_cache else {}
        if self._splits_batches and self.attention not in ("eager", "sdpa"):
            raise ConfigError(
                f"DataParallel cannot split the documents' bounds that {self.attention} needs. "
                "Start one process for each GPU, as torchrun does, or use attn_implementation='sdpa'."
            )

    def device(self, fallback: torch.device) -> torch.device:
        """Returns the device that the model computes on. Offloaded weights do not tell, so `fallback` stands then."""
        device = next(self.module.parameters()).device
        is_offloaded = hasattr(self.module, "_hf_hook") or _is_sharded(self.module)
        return fallback if device.type == "meta" or (device.type == "cpu" and is_offloaded) else device

    def refusal(self, reason: str, remedy: str = _USE_PAD) -> ConfigError:
        return ConfigError(f"{type(self.inner).__name__} cannot take packed rows: {reason}. {remedy}")

    def check_row_length(self, length: int) -> None:
        """Refuses settings that change a document's result only in rows longer than those of the trial."""
        config, limits = self.config, {}
        rope = getattr(config, "rope_parameters", None) or {}
        for settings in (rope, *(value for value in rope.values() if isinstance(value, dict))):
            reason = "it scales its rotary positions by the longest document of a batch"
            if settings.get("rope_type") == "longrope":
                limits[reason] = settings["original_max_position_embeddings"]
            elif settings.get("rope_type") == "dynamic":
                limits[reason] = config.max_position_embeddings
        if getattr(config, "attn_temperature_tuning", False):
            limits["it scales attention by a token's place in the row, not in its document"] = config.floor_scale - 1
        for reason, limit in limits.items():
            if length > limit:
                raise self.refusal(f"in rows of over {limit:,} tokens {reason}", f"Pack to at most {limit:,} tokens.")

    def inputs(self, method: _Method, tokens: Tensor, starts: Tensor, real: Tensor) -> dict[str, Any]:
        """Returns all the inputs that depend on where the documents lie."""
        device = self.device(tokens.device)
        # Position 0 throughout the padding makes each of its tokens attend to itself alone, so none gives NaN.
        positions = ((_count_within(real, starts) - 1) * real).to(device)
        inputs: dict[str, Any] = {POSITIONS: positions}
        if method.padding_idx is not None:
            counted = real & (tokens != method.padding_idx)
            inputs[POSITIONS] = (_count_within(counted, starts) * counted + method.padding_idx).to(device)
        if method.mask is not None:
            inputs["attention_mask"] = self._mask(method.mask, positions)
        if not self._splits_batches:
            bounds = nn.functional.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=starts.numel())
            inputs["cu_seq_lens_q"] = inputs["cu_seq_lens_k"] = bounds.to(device, torch.int32)
            inputs["max_length_q"] = inputs["max_length_k"] = int(bounds.diff().max())
        taken = {name: value for name, value in inputs.items() if self._takes_any or name in self.parameters}
        return {TOKENS: tokens.to(device), **taken, **self.without_cache}

    def _mask(self, kind: str, positions: Tensor) -> Any:
        """Returns a mask in the attention implementation's own form, or one for each type of layer if they differ."""
        config = self.config
        has_window = getattr(config, "sliding_window", None) is not None
        layer_types = set(
            getattr(config, "layer_types", None) or ["sliding_attention" if has_window else "full_attention"]
        )
        embeddings = positions.new_empty((*positions.shape, 0), dtype=self.inner.dtype)  # for their shape and type
        options = {"position_ids": positions, f"allow_is_{kind}_skip": False}
        masks = {
            name: getattr(masking_utils, _MASKS[kind][name])(config, embeddings, None, None, **options)
            for name in layer_types
        }
        return masks if len(masks) > 1 else masks.popitem()[1]


def _parameters_of(module: nn.Module) -> tuple[set[str], bool]:
    """Returns the names that a module's `forward` lists, and whether it takes others too."""
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    names = {each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
    return names, any(each.kind is each.VAR_KEYWORD for each in parameters)


def _is_sharded(module: nn.Module) -> bool:
    return any(kind.__name__ in ("FSDPModule", "FullyShardedDataParallel") for kind in type(module).__mro__)


# Asking the model


def _find_method(model: _Model) -> _Method:
    """Returns the first method under which a pack gives its documents' own results, and refuses a model with none."""
    if model.inner.config.is_encoder_decoder:
        raise model.refusal("it is an encoder-decoder, whose decoder would attend to all the documents of a row")
    if getattr(model.config, "attention_type", None) == "block_sparse":  # a short input would switch it off for good
        raise model.refusal("its block-sparse attention depends on a token's place in the row")
    # Other layers carry a state along the row, or select and pool tokens in ways that a short trial would not show.
    if others := set(getattr(model.config, "layer_types", None) or ()) - _MASKS["causal"].keys():
        raise model.refusal(f"its layers of type {listed(sorted(others))} would mix the documents of a row")
    with _left_unchanged(model):
        trial = _Trial(model)
        problems = []
        for method in _methods_to_try(model):
            if (problem := trial.problem_with(method)) is None:
                return replace(method, shifts_labels=trial.shifts_labels())
            problems.append(problem)
    other = "" if model.attention in ("eager", "sdpa") else "Try attn_implementation='sdpa'. If that is refused too: "
    raise model.refusal(
        f"with {model.attention} attention, no mask or positions give a document in a pack the result that it has "
        f"alone ({problems[0]}). Recurrent and convolution layers cause that, as does a model that takes no "
        "position_ids or no mask for pairs of tokens",
        other + _USE_PAD,
    )


def _methods_to_try(model: _Model) -> Iterator[_Method]:
    tables = (module for name, module in model.inner.named_modules() if "position" in name.rpartition(".")[2])
    padding_idx = next((table.padding_idx for table in tables if getattr(table, "padding_idx", None) is not None), None)
    for numbering in dict.fromkeys([padding_idx, None]):
        # Positions that skip the pad token do not show where documents start.
        if numbering is None or "flash" in model.attention:
            yield _Method(None, numbering)
        if "flash" not in model.attention:
            yield from (_Method(mask, numbering) for mask in _MASKS)


class _Trial:
    """Compares what each of a model's modules is given for a few documents, alone and in a pack.

    Logits would not do. In a new model a neighbour changes them by less than bfloat16 rounds them, though it changes
    the output of attention or a convolution by about its whole size. After each comparison the module gets the values
    from the documents alone, so that rounding errors do not add up from layer to layer.
    """

    def __init__(self, model: _Model) -> None:
        self._model, self._documents = model, _trial_documents(model.config).to(model.device(torch.device("cpu")))
        self._unpacked = {TOKENS: self._documents, **model.without_cache}
        self._alone: dict[_Place, Tensor] = {}
        self._differing: list[str] = []
        self._tolerance = 2e-3  # above the rounding of TF32
        with self._refusing_errors():
            self._run(self._unpacked, self._record)
        if _OUTPUT not in self._alone:
            raise model.refusal("it gives no logits for each token, so its result would be that of a whole row")

    def problem_with(self, method: _Method) -> str | None:
        """Returns what goes wrong when the documents are packed and passed by this method, or None."""
        tokens = self._documents.reshape(_ROWS, _FILLED)
        tokens = torch.cat([tokens, tokens[:, :_PADDING]], 1)
        places = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        self._differing.clear()
        try:
            self._run(self._model.inputs(method, tokens, places % _LENGTH == 0, places < _FILLED), self._compare)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"it raises {error!r}"
        return f"the first difference is in {self._differing[0]}" if self._differing else None

    def shifts_labels(self) -> bool:
        """Returns whether the model predicts label t from the tokens before t, so that it never uses the first."""
        if "labels" not in self._model.parameters:  # the caller computes the loss, which for a decoder is shifted
            return any(getattr(module, "is_causal", False) is True for module in self._model.inner.modules())
        none = torch.full_like(self._documents, IGNORED_LABEL)
        only_first = torch.cat([torch.zeros_like(none[:, :1]), none[:, 1:]], 1)
        with self._refusing_errors():
            outputs = [self._model.module(**self._unpacked, labels=labels) for labels in (none, only_first)]
            losses = [output["loss"] if isinstance(output, Mapping) else output[0] for output in outputs]
            return torch.allclose(losses[0], losses[1], equal_nan=True)

    @contextmanager
    def _refusing_errors(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise self._model.refusal(
                f"it cannot be checked, since a few plain rows make it raise {error!r}"
            ) from error

    def _run(self, inputs: dict[str, Any], visit: Callable[[_Place, Tensor], Tensor]) -> None:
        """Runs the model, passing through `visit` each tensor that a module is given, and lastly the logits."""
        calls: Counter[str] = Counter()

        def before(name: str, _: nn.Module, args: Any, kwargs: Any) -> Any:
            calls[name] += 1

            def visited(place: int | str, value: Any) -> Any:
                is_activation = type(value) is Tensor and value.is_floating_point() and value.ndim > 2
                return visit((name, calls[name], place), value) if is_activation else value

            args = tuple(visited(place, value) for place, value in enumerate(args))
            return args, {place: visited(place, value) for place, value in kwargs.items()}

        with ExitStack() as hooks:
            for name, module in self._model.inner.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    hook = partial(before, f"the input of {name}")
                    hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            output = self._model.module(**inputs)
        if isinstance(output, Mapping):
            output = output.get("logits", output.get("last_hidden_state"))
        output = output[0] if isinstance(output, tuple) else output
        if isinstance(output, Tensor) and output.ndim > 2:
            visit(_OUTPUT, output)

    def _record(self, key: _Place, values: Tensor) -> Tensor:
        if _DOCUMENTS in values.shape and _LENGTH in values.shape:
            self._alone[key] = values.to("cpu", copy=True)
        self._tolerance = max(self._tolerance, 4 * torch.finfo(values.dtype).eps)
        return values

    def _compare(self, key: _Place, values: Tensor) -> Tensor:
        alone = self._alone.get(key)
        if alone is None or (axes := _row_and_token_axes(alone, values)) is None:
            if key == _OUTPUT:
                self._differing.append("the shape of the logits")
            return values
        values = values.clone()
        packed, alone = values.movedim(axes, (0, 1))[:, :_FILLED], alone.to(values.device).movedim(axes, (0, 1))
        expected = alone.flatten(2).float()
        errors = (packed.reshape(expected.shape).float() - expected).norm(dim=2).amax(1)
        is_close = errors <= self._tolerance * expected.norm(dim=2).mean(1)
        # A fault shows in most documents. In just one or two, rounding may have sent a token to another expert.
        if is_close.sum() <= _DOCUMENTS // 2:
            self._differing.append(key[0])
        packed.copy_(alone.reshape(packed.shape))
        return values


def _row_and_token_axes(alone: Tensor, packed: Tensor) -> tuple[int, int] | None:
    """Returns the axes of rows and of tokens, or None for a tensor that does not hold one entry for each token."""
    sizes = list(zip(alone.shape, packed.shape, strict=False))
    rows, tokens = (_DOCUMENTS, _ROWS), (_LENGTH, _FILLED + _PADDING)
    if alone.ndim != packed.ndim or sorted(pair for pair in sizes if pair[0] != pair[1]) != [rows, tokens]:
        return None
    return sizes.index(rows), sizes.index(tokens)


def _trial_documents(config: Any) -> Tensor:
    """Returns distinct documents. They hold the pad and mask tokens, since some models count those in each row."""
    special = {getattr(config, f"{name}_token_id", None) for name in ("pad", "mask")} - {None}
    size = getattr(config, "vocab_size", None) or 2
    ordinary = [token for token in range(min(size, 1000)) if token not in special]
    documents = np.random.default_rng(0).choice(ordinary, (_DOCUMENTS, _LENGTH))
    for name, places in ("pad", np.s_[:, 3]), ("mask", np.s_[::2, 4:6]):
        if (token := getattr(config, f"{name}_token_id", None)) is not None and 0 <= token < size:
            documents[places] = token
    return torch.from_numpy(documents)


@contextmanager
def _left_unchanged(model: _Model) -> Iterator[None]:
    """Evaluates without gradients or compilation, and then restores the modes, buffers and random generators."""
    modes: dict[Any, bool] = {module: module.training for module in model.module.modules()}
    small = (buffer for buffer in model.module.buffers() if buffer.numel() <= _LARGEST_SAVED_BUFFER)
    buffers = [(buffer, buffer.clone()) for buffer in small if not buffer.is_meta]
    device = model.device(torch.device("cpu"))
    with (
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        torch.inference_mode(False),  # what the model caches must be usable in training
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            for module in modes:
                module.training = False
            yield
        finally:
            for module, training in modes.items():
                module.training = training
                if _is_sharded(module) and hasattr(type(module), "reshard"):  # else its weights stay gathered
                    module.reshard()
            for buffer, saved in buffers:
                if not torch.equal(buffer, saved):
                    buffer.copy_(saved)
