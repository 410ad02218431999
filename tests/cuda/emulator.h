// Runs CUDA kernels on the CPU. The threads of a block are coroutines, which take turns whenever
// one waits at a barrier or a shuffle.
#include <math.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)

static struct { unsigned x; } threadIdx, blockIdx, gridDim;

static float from_half(unsigned short h) { _Float16 x; memcpy(&x, &h, 2); return x; }
template <class T> unsigned short to_half(T x) { _Float16 y = x; unsigned short h; memcpy(&h, &y, 2); return h; }
static float __int_as_float(int bits) { float x; memcpy(&x, &bits, 4); return x; }
static double __longlong_as_double(long long bits) { double x; memcpy(&x, &bits, 8); return x; }
template <class T> void atomicAdd(T* total, T x) { *total += x; }
template <class T> void atomicMax(T* most, T x) { if (x > *most) *most = x; }
static unsigned atomicCAS(unsigned* word, unsigned old, unsigned x) {
  unsigned seen = *word;
  if (seen == old) *word = x;
  return seen;
}

enum { MOST_THREADS = 256, STACK = 1 << 16, FINISHED = 0, AT_BARRIER = 1, AT_SHUFFLE = 2 };
static ucontext_t scheduler, threads[MOST_THREADS];
static char stacks[MOST_THREADS][STACK];
static int states[MOST_THREADS];
static void (*current)(long long*);
static long long* current_arguments;

static void wait_at(int where) {
  states[threadIdx.x] = where;
  swapcontext(&threads[threadIdx.x], &scheduler);
}
static void __syncthreads() { wait_at(AT_BARRIER); }

template <class T> T __shfl_xor_sync(unsigned mask, T x, int distance) {
  static T offered[MOST_THREADS];
  offered[threadIdx.x] = x;
  wait_at(AT_SHUFFLE);
  T got = offered[threadIdx.x ^ (distance & 31)];
  wait_at(AT_SHUFFLE);
  return got;
}

static void run_thread() { current(current_arguments); states[threadIdx.x] = FINISHED; }

// Returns 0 if some thread of a block missed a barrier or a shuffle that the others reached.
extern "C" int launch(void (*kernel)(long long*), int waits, int blocks, int size, long long* arguments) {
  current = kernel, current_arguments = arguments, gridDim.x = blocks;
  for (int block = 0; block < blocks; block++) {
    blockIdx.x = blocks - 1 - block;
    for (int t = 0; t < size; t++) {
      threadIdx.x = t * 77 % size;  // a GPU promises no order
      if (!waits) { kernel(arguments); continue; }
      getcontext(&threads[t]);
      threads[t].uc_stack = {stacks[t], 0, STACK};
      threads[t].uc_link = &scheduler;
      makecontext(&threads[t], run_thread, 0);
    }
    for (int round = 0; waits && (round == 0 || states[0] != FINISHED); round++) {
      // In both directions by turns, so that a missing barrier shows.
      for (int t = 0; t < size; t++) {
        threadIdx.x = round % 2 ? size - 1 - t : t;
        swapcontext(&scheduler, &threads[threadIdx.x]);
      }
      for (int t = 0; t < size; t++) if (states[t] != states[0]) return 0;
    }
  }
  return 1;
}
