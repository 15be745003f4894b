"""Exports a built-in learner's greedy policy as an ONNX model."""
