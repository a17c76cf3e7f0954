"""The subcommands of `mapvl`."""
