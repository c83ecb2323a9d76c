"""Humming with its activations quantised to FP8."""

from functools import partial

from cases import time_all
from humming_a16 import make
from layers import layer_cases

if __name__ == "__main__":
    time_all(layer_cases("Humming", partial(make, fp8_inputs=True)))
