"""The options in the Launchpad."""

import dagster as dg
from pydantic import Field

from robodata_pipelines.lab.steps import Overrides


class BuildConfig(dg.Config):
    """Options for one conversion. They hold for this run alone."""

    force: bool = Field(default=False, description="Encode every episode again, and replace another tool's changes.")
    allow_removal: bool = Field(default=False, description="Remove vanished episodes even if there are many.")


class ExportConfig(dg.Config):
    """Options for one export. They hold for this run alone."""

    force: bool = Field(default=False, description="Export every episode again, and replace another tool's changes.")


class _Overriding(dg.Config):
    """Options that lie over one section of the settings files."""

    reset: bool = Field(default=False, description="Forget an earlier run's options, and follow the settings files.")

    def overrides(self) -> Overrides:
        values = self.model_dump(exclude={"force", "reset"}, exclude_none=True)
        values |= {"resize_size": None} if values.get("resize_size") == [] else {}
        return values if values or self.reset else None


class StatsConfig(_Overriding):
    """Options for the statistics. All but `force` hold for later runs too, until `reset` or a change of `stats`."""

    force: bool = Field(default=False, description="Sample the pictures of all episodes, not only of new ones.")
    features: list[str] | None = Field(default=None, description="Recompute only these features, such as [action].")
    video_frames_per_episode: int | None = Field(default=None, description="Frames sampled from each episode.")
    quantiles: str | None = Field(
        default=None, description="'merged', 'exact', or 'lerobot' for those of lerobot 0.4.4."
    )


class CropConfig(_Overriding):
    """Options for the crop. All but `force` hold for later runs too, until `reset` or a change of `crop`."""

    force: bool = Field(default=False, description="Crop every episode again.")
    roi_mode: str | None = Field(default=None, description="'center_square', or 'manual' with crop_params.")
    crop_params: dict[str, list[int]] | None = Field(
        default=None, description="For each camera, [top, left, height, width]. A camera without a box stays as it is."
    )
    resize_size: list[int] | None = Field(default=None, description="[height, width], or [] to crop only.")
    task: str | None = Field(default=None, description="Replaces every task.")
