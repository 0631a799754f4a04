"""ThresholdedRelu: x above a threshold, and a value elsewhere."""
