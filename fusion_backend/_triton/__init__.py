"""Every use of Triton's private interfaces, which differ between its versions."""
