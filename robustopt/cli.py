"""The ``robustopt`` command. Its subcommands come from the plugins."""

from typing import Any

import click

from robustopt.extension.discovery import hint, registry


class Command(click.Command):
    """A command that reports bad input as one message, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (ValueError, OSError, FloatingPointError, MemoryError, OverflowError) as error:
            raise click.ClickException(_message(error)) from error
        except RuntimeError as error:
            if "allocate" not in str(error):
                raise
            raise click.ClickException(f"The job does not fit in memory. {error}") from error


class _PluginCommands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(registry().offers("commands"))

    def get_command(self, ctx: click.Context, cmd_name: str) -> Any:
        if cmd_name not in (known := self.list_commands(ctx)):
            ctx.fail(f"No such command {cmd_name!r}. {hint(cmd_name, known)}")
        try:
            return registry().factory("commands", cmd_name)
        except ValueError as error:
            clash = str(error)
            settings = {"ignore_unknown_options": True, "allow_extra_args": True}
            return click.Command(cmd_name, settings, lambda: ctx.fail(clash), help=clash)


@click.group(cls=_PluginCommands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="robustopt")
def main() -> None:
    """Robust meta-learning. Results go to stdout, progress to stderr."""


def _message(error: Exception) -> str:
    import pydantic

    from robustopt.extension.settings import explain

    return explain(error) if isinstance(error, pydantic.ValidationError) else str(error)
