"""Published methods that fit their heads to the feature statistics of a frozen backbone."""
