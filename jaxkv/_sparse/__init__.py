"""The hot buffer that keeps selected tokens of a long context on the device."""
