"""The method `analytic`: training from scratch with no stored image."""
