"""Add-ons wrap any suitable method's stages. They know no method, nor each other."""
