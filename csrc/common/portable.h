#pragma once

// For code that both devices run. Always inlined, so that no CPU build links to another's copy.
#ifdef __CUDACC__
#define NORMFAST_INLINE __host__ __device__ __forceinline__
#else
#define NORMFAST_INLINE inline __attribute__((always_inline))
#endif
