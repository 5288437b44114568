"""The HTTP server, for a model directory and an ONNX file alike."""
