cmake_minimum_required(VERSION 3.24)
project(normfast LANGUAGES CXX)

set(NORMFAST_DEVICE cpu CACHE STRING "Which module to build: cpu or cuda")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

include_directories(csrc)
add_subdirectory(csrc/${NORMFAST_DEVICE})
