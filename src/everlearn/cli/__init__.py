"""The command line. It imports torch only inside the commands that need it."""
