"""The columns whose names say how they must be padded, as transformers and TRL read them."""

from collections.abc import Mapping

LABELS, ATTENTION_MASK = "labels", "attention_mask"
# PyTorch's and Hugging Face's losses skip this label.
IGNORED = -100
# A token counts in the loss only where each of these is nonzero.
LOSS_MASKS = ("assistant_masks", "completion_mask", "loss_mask")

PAD_VALUES: Mapping[str, int] = {
    LABELS: IGNORED,
    ATTENTION_MASK: 0,
    **dict.fromkeys(LOSS_MASKS, 0),
    "special_tokens_mask": 1,
}
