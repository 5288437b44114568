"""Methods that train prompts or adapters on a frozen vision transformer in every task."""
