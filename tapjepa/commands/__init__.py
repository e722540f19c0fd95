"""The command line, and the commands that span several stages."""
