// Stands in for the CUDA runtime, the driver and NVML, with one GPU whose memory is used up.
#include <cstddef>

extern "C" {
constexpr int out_of_memory = 2;

int cudaMalloc(void**, size_t) { return out_of_memory; }
int cudaMemGetInfo(size_t* free, size_t* total) { return *free = 0, *total = size_t{24} << 30, 0; }
int cudaGetDevice(int* device) { return *device = 0, 0; }
int cudaGetDeviceCount(int* count) { return *count = 1, 0; }
int cudaDeviceGetStreamPriorityRange(int* least, int* most) { return *least = 0, *most = -5, 0; }
int cudaStreamIsCapturing(void*, int* status) { return *status = 0, 0; }
int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count, void*) { return *count = 0, 0; }

#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cudaGetLastError) SUCCEEDS(cudaSetDevice) SUCCEEDS(cudaGetDeviceProperties_v2)
SUCCEEDS(nvmlInit_v2) SUCCEEDS(nvmlDeviceGetHandleByPciBusId_v2)
// torch looks these up, and never calls them here.
SUCCEEDS(cuMemAddressReserve) SUCCEEDS(cuMemAddressFree) SUCCEEDS(cuMemCreate)
SUCCEEDS(cuMemRelease) SUCCEEDS(cuMemMap) SUCCEEDS(cuMemUnmap) SUCCEEDS(cuMemSetAccess)
SUCCEEDS(cuGetErrorString)
}
