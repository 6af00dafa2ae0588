from support.command_line import cli, planned, project, train, trained  # noqa: F401
