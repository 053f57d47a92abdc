"""Dagster's command `dg`, in this very Python. `robodata up` runs this module."""

import logging

from dagster_dg_cli.cli import main

if __name__ == "__main__":
    # It would warn that the lab's dagster.yaml is not used. `robodata up` has copied that to where Dagster reads it.
    logging.getLogger("dagster").addFilter(lambda record: "instance configuration value" not in str(record.msg))
    main()
