telemetry:
  enabled: false
nux:
  enabled: false

# History lives in .dagster beside this file, and survives a restart.
storage:
  sqlite:
    base_dir: .dagster
compute_logs:
  module: dagster._core.storage.local_compute_log_manager
  class: LocalComputeLogManager
  config:
    base_dir: .dagster/logs
local_artifact_storage:
  module: dagster._core.storage.root
  class: LocalArtifactStorage
  config:
    base_dir: .dagster

# Runs share the machine's cores, so more of them at once only cost memory.
concurrency:
  runs:
    max_concurrent_runs: 3
    tag_concurrency_limits:
      - key: dagster/partition
        value: {applyLimitPerUniqueValue: true}
        limit: 1
run_coordinator:
  module: dagster.core.run_coordinator
  class: QueuedRunCoordinator
  config:
    dequeue_interval_seconds: 1

# Failed runs are requested again by the sensor, so Dagster's own retries stay off.
run_monitoring:
  enabled: true

# In days. `keep_runs_days` in robodata.yaml does the same for automatic runs and their logs.
retention:
  sensor:
    purge_after_days: {skipped: 1, failure: 7, success: 30}
  schedule:
    purge_after_days: {skipped: 30, failure: 30, success: 30}
