// cuda.py concatenates the kernel files in order of name, and compiles them without headers. It
// defines the upper-case constants from the values that the CPU path uses, and inserts the CPU
// path's `portable` functions after this file.
//
// A batch of tiles is a C-contiguous (tiles, height, width, 3) byte array, and blockIdx.x is the
// tile. A tile whose item of `dropped` is set is skipped by every later kernel. Kernels that reduce
// a tile have one block for it, so __syncthreads() orders their work; the others have several.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned long long u64;

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS)
#define EACH(i, count) for (int i = threadIdx.x; i < (count); i += blockDim.x)
// Distributes the indices over a tile's blocks.
#define EACH_PART(i, count) for (int i = blockIdx.y; i < (count); i += gridDim.y)

// Returns this tile's slice of `array`, which has `size` items per tile.
template <typename T> __device__ T* get_slice(T* array, int size) {
  return array + (u64)blockIdx.x * size;
}

__device__ int clamp(int value, int low, int high) { return min(max(value, low), high); }

// Python's min, max, / and ** 2, for the portable functions.
template <typename A, typename B> __device__ auto get_min(A a, B b) { return b < a ? +b : +a; }
template <typename A, typename B> __device__ auto get_max(A a, B b) { return b > a ? +b : +a; }
template <typename T> __device__ auto get_min(T a, T b, T c) { return get_min(get_min(a, b), c); }
template <typename T> __device__ auto get_max(T a, T b, T c) { return get_max(get_max(a, b), c); }
template <typename A, typename B> __device__ double divide(A a, B b) { return (double)a / b; }
__device__ float divide(float a, float b) { return a / b; }
template <typename T> __device__ T square(T value) { return value * value; }

// Calls visit(pixel) for each pixel of a tile, and with `modifies` stores its changes. A thread
// loads four pixels as three aligned words, since single bytes would not saturate the memory bus.
template <bool modifies = false, typename Visit>
__device__ void visit_pixels(u8* tile, int pixel_count, Visit visit) {
  const int head = min((int)((u64)tile % 4), pixel_count), group_count = (pixel_count - head) / 4;
  EACH(i, pixel_count - 4 * group_count) visit(tile + 3 * (i < head ? i : 4 * group_count + i));
  EACH(group, group_count) {
    unsigned* words = (unsigned*)(tile + 3 * head) + 3 * group;
    u8 bytes[12];
#pragma unroll
    for (int k = 0; k < 12; k++) bytes[k] = words[k / 4] >> k % 4 * 8;
#pragma unroll
    for (int k = 0; k < 12; k += 3) visit(bytes + k);
#pragma unroll
    for (int k = 0; k < 12 * modifies; k += 4)
      words[k / 4] = bytes[k] | bytes[k + 1] << 8 | bytes[k + 2] << 16 | (unsigned)bytes[k + 3] << 24;
  }
}

// The functions below have barriers, so every thread of the block must call them.

__device__ void clear_counts(int* counts, int bin_count) {
  __syncthreads();
  EACH(i, bin_count) counts[i] = 0;
  __syncthreads();
}

// Makes each of `histogram_count` consecutive histograms cumulative, with 32 threads for each.
__device__ void accumulate_counts(int* counts, int histogram_count, int bin_count) {
  __shared__ int chunk_totals[THREADS];
  const int thread = threadIdx.x, length = thread < 32 * histogram_count ? bin_count / 32 : 0;
  int* chunk = counts + thread * length;
  int total = 0;
  __syncthreads();
  for (int k = 0; k < length; k++) total += chunk[(k + thread) % length];  // No bank conflicts.
  chunk_totals[thread] = total, total = 0;
  __syncthreads();
  for (int other = thread / 32 * 32; length && other < thread; other++) total += chunk_totals[other];
  for (int k = 0; k < length; k++) chunk[k] = total += chunk[k];
  __syncthreads();
}

// Adds each of `values` over the block, into `totals` in shared memory. Unlike atomic additions,
// this has a fixed order, and so gives the same result on every run.
template <int count, typename T> __device__ void sum_over_block(const T* values, double* totals) {
  __shared__ double by_thread[THREADS], by_lane[count][32];
#pragma unroll
  for (int k = 0; k < count; k++) {
    by_thread[threadIdx.x] = values[k];
    __syncthreads();
    EACH(lane, 32) {
      double sum = 0;
      for (int thread = lane; thread < THREADS; thread += 32) sum += by_thread[thread];
      by_lane[k][lane] = sum;
    }
    __syncthreads();
  }
  EACH(k, count) {
    totals[k] = 0;
    for (int lane = 0; lane < 32; lane++) totals[k] += by_lane[k][lane];
  }
  __syncthreads();
}
