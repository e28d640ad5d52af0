// Two warps exchange values with no barrier between them. Racecheck must report it.
extern "C" __global__ void thor_trt_planted_race(int* out) {
  __shared__ volatile int values[64];
  values[threadIdx.x] = out[threadIdx.x];
  out[threadIdx.x] = values[63 - threadIdx.x];
}
