"""The rules for what surrounds the C++: shell commands, Makefiles, CMake, requirements and Python."""
