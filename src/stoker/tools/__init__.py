"""The `stoker` command, and what its subcommands do."""
