"""Each subcommand's arguments."""
