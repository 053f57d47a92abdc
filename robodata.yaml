# yaml-language-server: $schema=robodata.schema.json
# Relative paths start from this file. Every setting is described in docs/settings.md.

raw: data/raw        # Each folder or recording directly inside is a dataset. A path or an s3:// URL.
output: data         # Datasets are written here, to lerobot/<name>, cropped/<name> and merged/<name>.
settle_seconds: 30   # Automatic runs wait until a recording has not changed for this long.

# For every dataset. A frame rate is never guessed: give one if your recordings do not store it.
defaults:
  # fps: 30

# For one dataset. A dataset.yaml in its folder wins over this.
datasets:
  # pick_cube: {fps: 50, task: Pick up the cube., crop: {resize_size: [96, 96]}}

# Training sets from several datasets: see docs/training-sets.md.
merges:
  # cubes: {from: [pick_*, /mnt/partner/pick], holdout: 0.1}
