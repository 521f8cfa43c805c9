"""`torch.compile` on CPU that gives eager's answer, bit for bit."""
