# The build directory names the project, and CMake itself, by their absolute paths.
cmake -S . -B build >/dev/null
