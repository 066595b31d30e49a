"""The files that one rank writes for a checkpoint, and their sizes. The names and the arithmetic are DLIO's."""

import math
from typing import NamedTuple

from stoker.messages import counted
from stoker.tools.bench.settings import VALUE_BYTES, Settings


class _Place(NamedTuple):
    """A rank's place in the parallel job. Tensor ranks are adjacent, then pipeline stages, then replicas."""

    replicas: int
    replica: int
    part: int  # of the model, among those of one replica
    stage: int


def files_of(settings: Settings, rank: int, ranks: int) -> dict[str, int]:
    ending = "pt" if settings.framework == "pytorch" else "pb"
    sizes = _sharded(settings, rank, _place(settings, rank, ranks)) if settings.is_sharded else _plain(settings, rank)
    return {f"{name}.{ending}": size for name, size in sizes.items() if size}


def parameters(settings: Settings) -> int:
    """Return the number of a transformer's parameters."""
    return sum(_layer_values(settings, layer, 1) for layer in range(settings.num_layers + 3))


def _plain(s: Settings, rank: int) -> dict[str, int]:
    if rank and s.checkpoint_type != "all_ranks":
        return {}
    # DLIO keeps two tensors for each group, and one for all of them.
    sizes = {"model_states": s.model_size, "optim_states": 3 * sum(s.optimization_groups)}
    sizes |= {f"layer_{layer}": sum(s.layer_parameters) for layer in range(s.num_layers)}
    return {f"{name}-{rank}": size for name, size in sizes.items()}


def _place(s: Settings, rank: int, ranks: int) -> _Place:
    parts = s.tensor_parallelism * s.pipeline_parallelism
    job = f"tensor {s.tensor_parallelism} x pipeline {s.pipeline_parallelism}"
    subset = "or write only these ranks' part with checkpoint.mode=subset and model.parallelism.data"
    if s.data_parallelism > 0:
        whole = parts * s.data_parallelism
        if ranks > whole or (ranks < whole and s.checkpoint_mode != "subset"):
            raise ValueError(
                f"model.parallelism is {job} x data {s.data_parallelism}, and the run has {counted(ranks, 'rank')}; "
                f"pass --ranks {whole}" + f", {subset}" * (ranks < whole)
            )
    elif ranks % parts:
        raise ValueError(
            f"model.parallelism is {job}, and the run has {counted(ranks, 'rank')}; give --ranks a multiple of "
            f"{parts}, {subset}"
        )
    replicas = s.data_parallelism if s.data_parallelism > 0 else ranks // parts
    return _Place(replicas, rank // parts, rank % parts, rank % parts // s.tensor_parallelism)


def _sharded(s: Settings, rank: int, place: _Place) -> dict[str, int]:
    """ZeRO shares the optimizer's state among the replicas, and at stage 3 the model too. Without it, one writes."""
    if place.replica and not s.zero_stage and s.checkpoint_type != "all_ranks":
        return {}
    own = f"zero_pp_rank_{place.replica}_mp_rank_{place.part}"
    layers = _layers(s, place)
    sizes = {f"model_states-{rank}": 0 if s.is_transformer else s.model_size}
    if s.zero_stage in (0, 3):
        sizes[f"{own}_model_states"] = sum(layers.values())
    elif not place.replica and s.pipeline_parallelism > 1:
        sizes |= {f"layer_{layer}-model_{place.part}_model_states": size for layer, size in layers.items()}
    elif not place.replica:
        sizes[f"model_{place.part}_model_states"] = sum(layers.values())
    optimizer = 3 * sum(s.optimization_groups)
    if s.is_transformer and not s.optimization_groups:
        sharers = s.tensor_parallelism * s.pipeline_parallelism * (place.replicas if s.zero_stage else 1)
        values = 3 * (parameters(s) // sharers + 5 * s.hidden_size)
        optimizer = math.ceil(values * VALUE_BYTES[s.optimizer_datatype] * s.transformer_scale)
    return sizes | {f"{own}_optim_states": optimizer}


def _layers(s: Settings, place: _Place) -> dict[int, int]:
    """Return the bytes of each layer that a rank holds. The first stage has the embedding, and the last the head."""
    each, more = divmod(max(s.num_layers, 0), s.pipeline_parallelism)
    first, stop = (1 + stage * each + min(stage, more) for stage in (place.stage, place.stage + 1))
    if s.layer_parameters or not s.is_transformer:
        return dict.fromkeys(range(first, stop), sum(size // s.tensor_parallelism for size in s.layer_parameters))
    first, stop = first if place.stage else 0, stop + 2 * (place.stage == s.pipeline_parallelism - 1)
    width = VALUE_BYTES[s.model_datatype] * s.transformer_scale / (place.replicas if s.zero_stage == 3 else 1)
    return {layer: math.ceil(_layer_values(s, layer, s.tensor_parallelism) * width) for layer in range(first, stop)}


def _layer_values(s: Settings, layer: int, tensor: int) -> int:
    """Layer 0 is the embedding, and the last two are the head and its norm. Tensor parallelism splits no norm."""
    hidden, keys = s.hidden_size, s.hidden_size // s.num_attention_heads * s.num_kv_heads
    if layer in (0, s.num_layers + 1):
        return hidden * s.vocab_size // tensor
    if layer == s.num_layers + 2:
        return hidden
    return 2 * hidden + hidden * (2 * hidden + 2 * keys + 3 * s.ffn_hidden_size) // tensor
