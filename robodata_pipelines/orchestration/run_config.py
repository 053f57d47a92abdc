"""The options in the Launchpad. One that is left out comes from the settings files."""

from typing import Any

import dagster as dg
from pydantic import Field


class BuildConfig(dg.Config):
    """Options for one conversion."""

    force: bool = Field(default=False, description="Encode every episode again, and replace another tool's changes.")
    allow_removal: bool = Field(default=False, description="Remove vanished episodes even if there are many.")


class StatsConfig(dg.Config):
    """Options for one run of the statistics."""

    force: bool = Field(default=False, description="Sample the pictures of all episodes, not only of new ones.")
    features: list[str] | None = Field(default=None, description="Recompute only these.")
    video_frames_per_episode: int | None = Field(default=None, description="Frames sampled from each episode.")
    quantiles: str | None = Field(default=None, description="'exact', or 'lerobot' for those of lerobot 0.4.4.")

    def overrides(self) -> dict[str, Any]:
        return self.model_dump(exclude={"force"}, exclude_none=True)


class CropConfig(dg.Config):
    """Options for one crop."""

    force: bool = Field(default=False, description="Crop every episode again.")
    roi_mode: str | None = Field(default=None, description="'center_square', or 'manual' with crop_params.")
    crop_params: dict[str, list[int]] | None = Field(default=None, description="Camera: [top, left, height, width].")
    resize_size: list[int] | None = Field(default=None, description="[height, width], or [] to crop only.")
    task: str | None = Field(default=None, description="Replaces every task.")

    def overrides(self) -> dict[str, Any]:
        values = self.model_dump(exclude={"force"}, exclude_none=True)
        return values | ({"resize_size": None} if self.resize_size == [] else {})
