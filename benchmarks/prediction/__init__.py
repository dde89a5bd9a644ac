"""From texts to vectors, beside ONNX Runtime, OpenVINO and the stock libraries."""
