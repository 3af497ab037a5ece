#!/usr/bin/python3
"""Prints the name of each GPU that the CUDA driver finds, or exits with 1 and says why there is none."""

import ctypes
import sys


def main() -> int | str:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        return f"the CUDA driver is not installed: {error}"
    count, device, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(128)
    if (result := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))) or not count.value:
        return f"the CUDA driver finds no GPU (CUDA error {result})"
    for ordinal in range(count.value):
        driver.cuDeviceGet(ctypes.byref(device), ordinal)
        driver.cuDeviceGetName(name, len(name), device)
        print(name.value.decode())
    return 0


if __name__ == "__main__":
    sys.exit(main())
