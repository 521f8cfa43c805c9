"""What identifies this machine's torch, CPU and compiler."""


def fingerprint() -> str:
    return ""
