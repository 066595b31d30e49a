"""A smaller version of a workload, which asks the storage for as many bytes a second."""

import math
from dataclasses import replace

from stoker.tools.bench.settings import Settings

# Fewer than this, over all ranks, are too few to measure.
_LEAST_STEPS = 16


def scaled(settings: Settings, scale: float, steps: int | None = None) -> Settings:
    """Return settings with fewer files, and then fewer samples in each.

    Once an epoch would have fewer than `steps` over all ranks, samples and times shrink.
    """
    if not 0 < scale <= 1:
        raise ValueError(f"--scale must be above 0 and at most 1, not {scale}; for more data, raise num_files_train")
    if scale == 1:
        if steps:
            raise ValueError("--steps is the length of epoch that --scale keeps; without it, set num_files_train")
        return settings
    each, least = settings.num_samples_per_file, steps or _LEAST_STEPS

    def files(split_files: int, batch_size: int) -> int:
        count = max(round(split_files * scale), -(-least * batch_size // each))
        return count if steps and split_files else min(count, split_files)

    train = files(settings.num_files_train, settings.batch_size)
    rest = scale * settings.num_files_train / train if train else 1.0
    fewer = min(max(round(each * rest), -(-least * settings.batch_size // max(train, 1))), each)
    # Rounding the counts is no reason to change the samples.
    size = rest * each / fewer
    size = 1.0 if size > 0.9 or settings.record_dims or settings.parquet_columns else size
    return replace(
        settings,
        num_files_train=train,
        num_files_eval=files(settings.num_files_eval, settings.batch_size_eval),
        num_samples_per_file=fewer,
        record_length=max(settings.record_length * size, 1),
        record_length_stdev=settings.record_length_stdev * size,
        record_length_resize=math.ceil(settings.record_length_resize * size),
        preprocess_time=settings.preprocess_time.scaled(size),
        computation_time=settings.computation_time.scaled(size),
        eval_time=settings.eval_time.scaled(size),
        transformer_scale=scale,
        model_size=math.ceil(settings.model_size * scale),
        layer_parameters=tuple(math.ceil(size * scale) for size in settings.layer_parameters),
        optimization_groups=tuple(math.ceil(size * scale) for size in settings.optimization_groups),
    )
