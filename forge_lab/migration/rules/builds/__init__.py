"""The rules for files other than C++: shell commands, Makefiles, CMake, requirements and Python."""
