"""What a loader has done, and what held it back."""

from dataclasses import dataclass, field

from stoker.messages import size_text

# Below this share of the time, waiting for batches is not worth tuning.
_NEGLIGIBLE = 0.05


@dataclass(frozen=True)
class Stats:
    """Totals on this rank since the loader was made. Printed, it names the bottleneck."""

    rows: int
    batches: int
    bytes: int
    elapsed_seconds: float  # inside `for` loops
    wait_seconds: float  # of those, waiting for a batch
    stage_seconds: dict[str, float]  # summed over threads
    decoded_bytes: int  # of chunked sources
    needed_bytes: int  # of those, for the rows that were asked for
    padding: float  # the share of padded columns that is padding
    skipped_rows: int
    # For each stage, what would speed it up in this loader.
    _advice: dict[str, str] = field(repr=False, compare=False)
    # Whether the loop waits for code of the user's that keeps one core busy and no more.
    gil_bound: bool = False

    @property
    def rows_per_second(self) -> float:
        return self.rows / self.elapsed_seconds if self.elapsed_seconds else 0.0

    @property
    def decode_ratio(self) -> float:
        return self.decoded_bytes / self.needed_bytes if self.needed_bytes else 1.0

    @property
    def bottleneck(self) -> str:
        """The slowest stage, or "training" if the loop hardly waits."""
        if self.wait_seconds <= _NEGLIGIBLE * self.elapsed_seconds:
            return "training"
        return max(self.stage_seconds, key=self.stage_seconds.__getitem__)

    def __str__(self) -> str:
        if not self.batches:
            return "No batches yet."
        stages = ", ".join(f"{stage} {seconds:.3g} s" for stage, seconds in self.stage_seconds.items())
        speed = f"{self.rows_per_second:,.0f} rows/s"
        lines = [
            f"{self.rows:,} rows in {self.batches:,} batches, {size_text(self.bytes)}, {speed}",
            f"Waited {self.wait_seconds:.3g} s of {self.elapsed_seconds:.3g} s. Work: {stages}",
        ]
        if self.needed_bytes:
            lines.append(f"Decoded {size_text(self.decoded_bytes)}, {self.decode_ratio:.2f}× what was needed")
        if self.padding:
            lines.append(f"Padding: {self.padding:.0%}")
        if self.skipped_rows:
            lines.append(f"Skipped rows: {self.skipped_rows:,}")
        return "\n".join([*lines, f"Bottleneck: {self.bottleneck}. {self._remedy()}"])

    def _remedy(self) -> str:
        if self.bottleneck == "training":
            return "The loader keeps up, so no setting would help."
        if self.bottleneck == "read" and self.decode_ratio > 2:
            return "Chunks are decoded many times over: use shuffle=True, or a larger Shuffle(memory=...)."
        if self.bottleneck == "collate" and self.padding > 0.5:
            return "Most of each batch is padding: batch with ByLength, or cap it with Pad(length=..., truncate=True)."
        bound = "Your code keeps just one core busy, as it does if it holds the GIL: try workers=Processes(n). "
        return bound * self.gil_bound + self._advice[self.bottleneck]
