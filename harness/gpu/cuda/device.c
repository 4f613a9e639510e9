/* The device is an A100, but for its memory and capability. Its kernels do nothing. */
#include "state.h"

struct State sim;
__thread int dry, last_error;

void sim_set_dry(int on) { dry = on; }

int cudaPeekAtLastError() { return last_error; }
int cudaGetLastError() {
  int error = last_error;
  last_error = cudaSuccess;
  return error;
}

GIVES(cudaGetDeviceCount, int, 1)
GIVES(cudaGetDevice, int, 0)
GIVES(cudaDriverGetVersion, int, 13000)
GIVES(cudaRuntimeGetVersion, int, 13000)
GIVES(cuCtxGetCurrent, void *, 1)
int cudaSetDevice(int index) { return index ? cudaErrorInvalidDevice : cudaSuccess; }
int cuDevicePrimaryCtxGetState(int index, unsigned *flags, int *active) { *active = 1; return cudaSuccess; }
int cuInit() { return cudaErrorNoDevice; } /* NVRTC and Triton then do without a driver. */

int cudaGetDeviceProperties(struct cudaDeviceProp *out, int index) {
  *out = (struct cudaDeviceProp){
      .name = "Simulated GPU", .major = sim.capability / 10, .minor = sim.capability % 10,
      .totalGlobalMem = sim.capacity, .multiProcessorCount = 108, .warpSize = 32, .l2CacheSize = 40 << 20,
      .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .maxBlocksPerMultiProcessor = 32,
      .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {2147483647, 65535, 65535},
      .regsPerBlock = 65536, .regsPerMultiprocessor = 65536, .sharedMemPerBlock = 48 << 10,
      .sharedMemPerBlockOptin = 163 << 10, .sharedMemPerMultiprocessor = 164 << 10, .unifiedAddressing = 1};
  return cudaSuccess;
}

int cudaDeviceGetAttribute(int *out, enum cudaDeviceAttr which, int index) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: *out = sim.capability / 10; break;
    case cudaDevAttrComputeCapabilityMinor: *out = sim.capability % 10; break;
    case cudaDevAttrMultiProcessorCount: *out = 108; break;
    case cudaDevAttrMaxGridDimX: *out = 2147483647; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *out = 48 << 10; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *out = 163 << 10; break;
    default: *out = 1024;
  }
  return cudaSuccess;
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *out) {
  *out = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = sim.capability, .binaryVersion = sim.capability};
  return cudaSuccess;
}
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(cuModuleLoadData)
SUCCEEDS(cuModuleGetFunction)
SUCCEEDS(__cudaPushCallConfiguration)
SUCCEEDS(__cudaPopCallConfiguration)
SUCCEEDS(__cudaGetKernel)

/* Outside a dry run nobody would compute a kernel's values, so its launch fails. */
#define LAUNCHES(name) int name() { return dry ? cudaSuccess : (last_error = cudaErrorNotSupported); }
LAUNCHES(__cudaLaunchKernel)
LAUNCHES(cudaLaunchKernel)
LAUNCHES(cudaLaunchKernelExC)
LAUNCHES(cuLaunchKernel)

GIVES(cublasCreate_v2, void *, malloc(1))
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasGetMathMode)
SUCCEEDS(cublasGetPointerMode_v2)
SUCCEEDS(cublasSetPointerMode_v2)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasDotEx)
LAUNCHES(cublasLtMatmul)
#define BLAS(type) \
  LAUNCHES(cublas##type##gemm_v2) LAUNCHES(cublas##type##gemmStridedBatched) LAUNCHES(cublas##type##gemv_v2) \
  LAUNCHES(cublas##type##dot_v2) LAUNCHES(cublas##type##trsm_v2) LAUNCHES(cublas##type##trsmBatched)
BLAS(S)
BLAS(D)
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) {
  *found = 1;
  return cudaSuccess;
}
