# Turing, Ampere and Hopper, with PTX for what comes after. The CUDAARCHS variable chooses others.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
endif()
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)

pybind11_add_module(_cuda NO_EXTRAS ../bindings/cuda.cpp
  attention.cu beam_step.cu cross_entropy.cu ranking.cu sample.cu)

# nvcc only warns of a kernel that calls a host function, and then leaves that code out.
target_compile_options(_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--diag-error=20011,20013,20014,20015>")
