"""W&B, MLflow and TensorBoard, which follow a run's logs. Only the callbacks need Keras."""
