from support.command_line import cli, project  # noqa: F401
