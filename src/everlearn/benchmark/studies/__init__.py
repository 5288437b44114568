"""The rows of the papers' tables and figures. Nothing here imports torch."""
