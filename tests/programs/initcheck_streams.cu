// A correct program, without jaxkv, that initcheck reports unless launches block:
//   nvcc -arch=native initcheck_streams.cu && compute-sanitizer --tool initcheck ./a.out
#include <cstdio>

__global__ void idle(int milliseconds) {
  for (int i = 0; i < milliseconds; ++i) __nanosleep(1000000);
}
__global__ void fill(int* value) { *value = 7; }
__global__ void copy(const int* value, int* result) { *result = *value; }

int main() {
  cudaStream_t own, other;
  cudaStreamCreateWithFlags(&own, cudaStreamNonBlocking);
  cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking);
  int *value, *result;
  cudaMallocHost(&result, sizeof(int));
  for (int round = 0; round < 10; ++round) {
    *result = 0;
    idle<<<1, 1, 0, other>>>(50);
    cudaMallocAsync(&value, sizeof(int), own);
    idle<<<1, 1, 0, other>>>(0);  // Without this launch, there is no report.
    fill<<<1, 1, 0, own>>>(value);
    cudaDeviceSynchronize();
    copy<<<1, 1, 0, own>>>(value, result);
    cudaFreeAsync(value, own);
    cudaDeviceSynchronize();
    printf("read %d\n", *result);
  }
}
