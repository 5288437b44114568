"""Decoding images to upright sRGB pixels, for training and for prediction alike."""
