"""Every use of PyTorch's private interfaces, which differ between its versions."""
