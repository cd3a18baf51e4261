// Runs a grid. The threads of a block take turns: each runs to its next barrier or warp instruction.

#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef uint8_t u8; typedef uint16_t u16; typedef uint32_t u32; typedef uint64_t u64;
typedef int8_t s8; typedef int16_t s16; typedef int32_t s32; typedef int64_t s64;
typedef _Float16 f16; typedef float f32; typedef double f64;

#define BITS(from, to, value) ((union { from given; to taken; }){.given = (value)}).taken
enum { EXITED = -1, WARP = 32 };

typedef struct Thread {
  u64 *registers;
  int resume, at_barrier, exchanges;
  unsigned tid[3], *ntid, *ctaid, *nctaid, laneid;
  u32 offered[2][6];  // To its warp. Successive instructions alternate, so that none overwrites what is unread.
} Thread;

static void **arguments;
static char shared[48 << 10] __attribute__((aligned(16)));
static unsigned shared_size;
static int (*is_allocated)(char *, size_t);

static void fail(const char *cause) { fprintf(stderr, "PTX emulator: %s\n", cause), abort(); }

static char *in_global(u64 address, size_t size) {
  if (address % size) fail("misaligned address");
  if (!is_allocated((char *)address, size)) fail("illegal address");
  return (char *)address;
}

static char *in_shared(u64 address, size_t size) {
  if (address % size || address > shared_size - size || size > shared_size) fail("bad address in shared memory");
  return shared + address;
}

static u32 offer_of(Thread *own, int lane, int word) { return own[lane - (int)own->laneid].offered[own->exchanges % 2][word]; }
static f32 half_of(u32 word, int half) { return BITS(u16, f16, word >> 16 * half); }

// One sum of mma.m16n8k16, with the fragments that the PTX ISA gives. A thread offers 4 words of A and then 2 of B.
static f32 mma(Thread *own, int at, f32 sum) {
  int row = own->laneid / 4 + at / 2 * 8, column = own->laneid % 4 * 2 + at % 2;
  for (int k = 0; k < 16; k++)
    sum += half_of(offer_of(own, row % 8 * 4 + k % 8 / 2, row / 8 + k / 8 * 2), k % 2) *
           half_of(offer_of(own, column * 4 + k % 8 / 2, 4 + k / 8), k % 2);
  return sum;
}

static void run_block(void (*kernel)(Thread *), Thread *threads, unsigned count) {
  memset(shared, 0xFF, shared_size);
  for (Thread *each = threads; each < threads + count; each++) each->resume = each->at_barrier = each->exchanges = 0;
  for (;;) {
    int barrier = 0, is_moving = 0;
    for (Thread *each = threads; each < threads + count; each++) {
      if (each->resume != EXITED && !each->at_barrier) kernel(each);
      is_moving |= each->resume != EXITED && !each->at_barrier;
      if (each->at_barrier) barrier = each->resume;
    }
    if (is_moving) continue;
    if (!barrier) return;
    for (Thread *each = threads; each < threads + count; each++) {
      if (each->resume != barrier) fail("not all threads reach the same barrier");
      each->at_barrier = 0;
    }
  }
}

static void run_grid(void (*kernel)(Thread *), int registers, unsigned *grid, unsigned *block) {
  unsigned count = block[0] * block[1] * block[2], place[3];
  if (count > 1024 || grid[1] > 65535 || grid[2] > 65535 || shared_size > sizeof shared) fail("invalid launch");
  u64 *file = calloc(count * registers, sizeof(u64));
  Thread threads[count];
  for (unsigned at = 0; at < count; at++)
    threads[at] = (Thread){file + at * registers, .tid = {at % block[0], at / block[0] % block[1], at / block[0] / block[1]},
                           block, place, grid, at % WARP};
  for (place[2] = 0; place[2] < grid[2]; place[2]++)
    for (place[1] = 0; place[1] < grid[1]; place[1]++)
      for (place[0] = 0; place[0] < grid[0]; place[0]++) run_block(kernel, threads, count);
  free(file);
}

#define LAUNCHER(name, registers)                                                                          \
  void launch_##name(unsigned *grid, unsigned *block, unsigned size, void **given, int (*check)(char *, size_t)) { \
    shared_size = size, arguments = given, is_allocated = check;                                           \
    run_grid(kernel_##name, registers, grid, block);                                                       \
  }
