"""How `--help` is laid out: the commands in groups, and examples under each command."""

from typing import Any

from typer.core import TyperGroup

GROUPS = {
    "Turn recordings into a dataset": ("inspect", "convert"),
    "Check a dataset": ("review", "verify"),
    "Prepare for training": ("merge", "crop", "stats", "export"),
    "Keep and fetch versions of a dataset": ("versions", "pin", "unpin", "pull"),
    "Convert new recordings automatically": ("init", "up", "build"),
    "Edit settings": ("schema",),
}


class GroupedCommands(TyperGroup):
    """Lists the commands under what people come to do. Typer's own panels need rich, which is slow to load."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for heading, names in GROUPS.items():
            with formatter.section(heading):
                formatter.write_dl([(one.ljust(width), self.commands[one].get_short_help_str(200)) for one in names])


def examples(*lines: str) -> str:
    """The end of a help text. The backspace keeps its lines from being wrapped into one."""
    return "\n".join(["\b", "Examples:" if len(lines) > 1 else "Example:", *(f"  robodata {line}" for line in lines)])
