from support.commands import cli, disk, in_an_empty_directory, make_run  # noqa: F401
