"""The process and the machine that eager runs on."""
