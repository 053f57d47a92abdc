"""Assets, checks, the sensor and the schedule: the only package that imports dagster."""
