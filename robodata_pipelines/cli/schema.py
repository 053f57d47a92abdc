"""The command that prints the JSON Schema of a settings file."""

from enum import StrEnum
from typing import Annotated

import typer

from robodata_pipelines.cli.help import examples
from robodata_pipelines.cli.shared import app
from robodata_pipelines.deferred import schemas


class SettingsFile(StrEnum):
    """The files that have a schema."""

    lab = "robodata.yaml"
    dataset = "dataset.yaml"


@app.command(epilog=examples("schema dataset.yaml > dataset.schema.json"))
def schema(
    file: Annotated[SettingsFile, typer.Argument(metavar="FILE", help="The file that the schema is for.")],
) -> None:
    """Print a JSON Schema, so that your editor checks settings.

    `robodata init` and `robodata inspect --write-config` set this up for the files that they write. For a file of
    your own, save the schema beside it, and make this its first line:

    \b
      # yaml-language-server: $schema=dataset.schema.json

    Your editor needs a YAML language server, such as the YAML extension of VS Code.
    """
    print(schemas.schema_text(file), end="")
