option(NORMFAST_EMULATE_AVX512 "For tests: build the 16-lane kernels from AVX2 instructions" OFF)

# The runtime is linked by name and not bundled, so it resolves to the copy that torch has loaded.
# That copy is GCC's: with another compiler's there would be two, and the kernels use one thread.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  find_package(OpenMP REQUIRED)
  link_libraries(OpenMP::OpenMP_CXX)
endif()

# Never -ffast-math: -inf and NaN carry meaning here.
add_compile_options(-Wall -Wextra -Wno-psabi -Wno-unknown-pragmas -ffp-contract=fast -fno-math-errno)

pybind11_add_module(_cpu NO_EXTRAS ../bindings/cpu.cpp)

# Call this from the plainest instruction set to the widest. The linker keeps the first copy of each
# template from the standard library, and a build must never be given a wider one's.
function(add_kernels isa lanes)
  add_library(${isa} OBJECT
    attention.cpp beam_step.cpp blocks.cpp cross_entropy.cpp kernels.cpp
    linear_by_input.cpp linear_by_output.cpp linear_quantized.cpp sample.cpp)
  target_compile_definitions(${isa} PRIVATE NORMFAST_ISA=${isa} NORMFAST_LANES=${lanes})
  target_compile_options(${isa} PRIVATE ${ARGN})
  target_link_libraries(_cpu PRIVATE ${isa})
endfunction()

add_kernels(baseline 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_compile_definitions(_cpu PRIVATE NORMFAST_X86)
  set(avx2_flags -mavx2 -mfma -mf16c)
  add_kernels(avx2 8 ${avx2_flags})
  if(NORMFAST_EMULATE_AVX512)
    target_compile_definitions(_cpu PRIVATE NORMFAST_EMULATE_AVX512)
    add_kernels(avx512 16 ${avx2_flags})
  else()
    add_kernels(avx512 16 ${avx2_flags} -mavx512f -mavx512dq -mavx512bw -mavx512vl)
  endif()
endif()
