"""Runs the PTX that Triton and NVRTC produce for sm_90 on the host, behind the real dispatcher.

Each kernel is translated to C++ (translate.py), in which a block's threads are coroutines
(machine.h). kernel.py compiles and launches it, and drivers.py stands in for the GPU.
docs/development.md says what this can and cannot show.
"""
