// The subset of CUDA that is needed to run the real kernel source on a CPU. A block's threads are
// fibres, and each runs to its next barrier before another starts, so a missing barrier gives wrong
// results.
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <functional>
#include <type_traits>
#include <utility>

#define __global__
#define __device__ inline
#define __launch_bounds__(...)
#define __shared__ static
using std::abs, std::max, std::min;

static struct { int x, y; } threadIdx, blockIdx, blockDim, gridDim;
enum { MAX_THREADS = 1024, STACK_BYTES = 1 << 15 };
static void *scheduler[5], *fibres[MAX_THREADS][5];
static std::function<void()> body;
static int finished;

// Unlike swapcontext, this makes no system call.
[[gnu::noipa]] static void jump_to(void** target) { __builtin_longjmp(target, 1); }
[[gnu::noipa]] static void switch_fibre(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump_to(to);
}

static int atomicAdd(int* total, int value) { return std::exchange(*total, *total + value); }
static int __popc(unsigned bits) { return __builtin_popcount(bits); }
static float __fdividef(float a, float b) { return a / b; }
#define __expf expf
static void __syncthreads() { switch_fibre(fibres[threadIdx.x], scheduler); }
static int __syncthreads_or(int predicate) {
  static int result;
  result = 0, __syncthreads();
  result |= predicate, __syncthreads();
  const int copy = result;
  return __syncthreads(), copy;
}

// Each fibre then waits for `body`, which it runs again whenever it is resumed after its end.
[[gnu::noipa]] static void start_fibre() {
  static char stacks[MAX_THREADS][STACK_BYTES];
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[threadIdx.x], 0, STACK_BYTES};
  makecontext(&context, [] { for (;; body(), finished++) __syncthreads(); }, 0);
  setcontext(&context);
}
[[gnu::noipa]] static void start_fibres() {
  for (threadIdx.x = 0; threadIdx.x < MAX_THREADS; threadIdx.x++)
    if (!__builtin_setjmp(scheduler)) start_fibre();
}

// False if some threads ended while others waited at a barrier.
static bool run_block(int threads) {
  static bool are_fibres_ready;
  if (!are_fibres_ready) start_fibres();
  for (finished = 0; !finished;)
    for (int i = 0; i < threads; i++) {
      threadIdx.x = blockIdx.x % 2 ? threads - 1 - i : i;  // Results must not depend on order.
      switch_fibre(scheduler, fibres[threadIdx.x]);
    }
  return are_fibres_ready = finished == threads;
}

// NumPy's type code for a pointer parameter's items, or '#' for an int.
template <typename T> char get_type_code() {
  using Item = std::remove_cv_t<std::remove_pointer_t<T>>;
  if (std::is_same_v<T, int>) return '#';
  if (std::is_same_v<Item, float>) return 'f';
  if (std::is_same_v<Item, int>) return 'i';
  return sizeof(Item) == 1 ? 'B' : sizeof(Item) == 2 ? 'H' : 'L';
}

template <typename... Ts, size_t... Is>
void call_kernel(void (*kernel)(Ts...), const long* values, std::index_sequence<Is...>) {
  kernel((Ts)values[Is]...);
}

// Returns 0 on success, 1 if the argument types differ from the kernel's, or 2 for a divergent barrier.
template <typename... Ts>
int launch_kernel(void (*kernel)(Ts...), int tiles, int blocks, int threads, const char* type_codes,
                  const long* values) {
  const char expected[] = {get_type_code<Ts>()..., 0};
  if (__builtin_strcmp(expected, type_codes)) return 1;
  body = [&] { call_kernel(kernel, values, std::index_sequence_for<Ts...>()); };
  blockDim.x = threads, gridDim = {tiles, blocks};
  for (blockIdx.x = 0; blockIdx.x < tiles; blockIdx.x++)
    for (blockIdx.y = 0; blockIdx.y < blocks; blockIdx.y++)
      if (!run_block(threads)) return 2;
  return 0;
}
