"""Lower the opset, one version at a time."""
