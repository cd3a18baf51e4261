// Runs a grid. The warps of a block take turns, each up to its next barrier. So do a warp's threads, each up to its
// next warp instruction.

#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef uint8_t u8; typedef uint16_t u16; typedef uint32_t u32; typedef uint64_t u64;
typedef int8_t s8; typedef int16_t s16; typedef int32_t s32; typedef int64_t s64;
typedef _Float16 f16; typedef float f32; typedef double f64;

#define BITS(from, to, value) ((union { from given; to taken; }){.given = (value)}).taken
enum { EXITED = -1, WARP = 32, MOST_SHARED = 99 << 10, MOST_COPIES = 128 };
#define HOT __attribute__((optimize("O2")))  // The kernels themselves are not worth the compiler's time.

// What a thread gives to the rest of its warp, at one instruction.
typedef struct { int instruction; u32 word; f32 left[8], right[4]; } Offer;
typedef struct { u64 target; char *source; int group; } Copy;

typedef struct Thread {
  u64 *registers;
  unsigned tid[3], *ntid, *ctaid, *nctaid, laneid, number;
  int resume, at_barrier, exchanges, warp_syncs;
  Offer offers[2];  // Successive instructions alternate, so that none overwrites what is unread.
  int copy_groups, copy_count;
  Copy copies[MOST_COPIES];
} Thread;

// An access to shared memory. Every block and every barrier begins a new epoch.
typedef struct { u64 epoch; unsigned thread; int warp_syncs; } Access;
typedef struct { Access write, reads[2]; } History;

static void **arguments;
static char shared[MOST_SHARED] __attribute__((aligned(16)));
static History histories[MOST_SHARED / 4];
static unsigned shared_size;
static u64 epoch;
static const char *kernel_name;
static int (*is_allocated)(char *, size_t);

static void fail(const char *cause) { fprintf(stderr, "PTX emulator: %s in %s\n", cause, kernel_name), abort(); }

HOT static char *in_global(Thread *own, u64 address, size_t size, int is_write) {
  if (address % size) fail("misaligned address");
  if (!is_allocated((char *)address, size)) fail("illegal address");
  return (char *)address;
}

HOT static int races(Access *earlier, Thread *own) {
  if (earlier->epoch != epoch || earlier->thread == own->number) return 0;
  return earlier->thread / WARP != own->number / WARP || earlier->warp_syncs == own->warp_syncs;
}

// Of a word's readers it remembers the last, and one whom the last does not stand for.
HOT static char *in_shared(Thread *own, u64 address, size_t size, int is_write) {
  if (address % size || address > shared_size - size || size > shared_size) fail("bad address in shared memory");
  Access now = {epoch, own->number, own->warp_syncs};
  for (History *word = histories + address / 4; word < histories + address / 4 + size / 4; word++) {
    if (races(&word->write, own) || (is_write && (races(word->reads, own) || races(word->reads + 1, own))))
      fail("race in shared memory");
    if (is_write) {
      word->write = now;
      continue;
    }
    int other_warp_is_kept = word->reads[1].epoch == epoch && word->reads[1].thread / WARP != own->number / WARP;
    if (races(word->reads, own) && !other_warp_is_kept) word->reads[1] = word->reads[0];
    word->reads[0] = now;
  }
  return shared + address;
}

// cp.async. Its target holds NaNs until the thread has waited for it.
static void start_copy(Thread *own, u64 target, u64 source, u32 size) {
  if (own->copy_count == MOST_COPIES || (size && size != 16)) fail("unsupported cp.async");
  memset(in_shared(own, target, 16, 1), 0xFF, 16);
  own->copies[own->copy_count++] = (Copy){target, size ? in_global(own, source, 16, 0) : NULL, own->copy_groups};
}

static void wait_for_copies(Thread *own, int pending_groups) {
  int done = 0;
  for (; done < own->copy_count && own->copies[done].group < own->copy_groups - pending_groups; done++) {
    char *target = in_shared(own, own->copies[done].target, 16, 1), *source = own->copies[done].source;
    source ? memcpy(target, source, 16) : memset(target, 0, 16);
  }
  own->copy_count -= done;
  memmove(own->copies, own->copies + done, own->copy_count * sizeof(Copy));
}

static Offer *offer(Thread *own, int instruction) {
  Offer *next = own->offers + ++own->exchanges % 2;
  return next->instruction = instruction, next;
}

HOT static Offer *offer_of(Thread *own, int lane) {
  Thread *other = own + (lane % WARP - (int)own->laneid);
  Offer *found = other->offers + own->exchanges % 2;
  if (other->exchanges < own->exchanges || found->instruction != own->offers[own->exchanges % 2].instruction)
    fail("not all lanes reach the same warp instruction");
  return found;
}

HOT static f32 half_of(u32 word, int half, int is_bf16) {
  u32 bits = word >> 16 * half & 0xFFFF, magnitude = bits & 0x7FFF;
  if (is_bf16) return BITS(u32, f32, bits << 16);
  f32 value = magnitude < 0x400 ? magnitude * 0x1p-24f : BITS(u32, f32, (magnitude << 13) + (112 << 23));
  if (magnitude >= 0x7C00) value = magnitude == 0x7C00 ? INFINITY : NAN;
  return bits >> 15 ? -value : value;
}

HOT static void offer_operands(Offer *own, int is_bf16, u32 *words) {
  for (int at = 0; at < 8; at++) own->left[at] = half_of(words[at / 2], at % 2, is_bf16);
  for (int at = 0; at < 4; at++) own->right[at] = half_of(words[4 + at / 2], at % 2, is_bf16);
}

// A thread's four sums of mma.m16n8k16, with the fragments that the PTX ISA gives.
HOT static void mma(Thread *own, f32 *sums) {
  for (int holder = 0; holder < 4; holder++) {  // It has k = 2 * holder and the next, and the same 8 further on.
    f32 *left = offer_of(own, own->laneid / 4 * 4 + holder)->left;
    for (int column = 0; column < 2; column++) {
      f32 *right = offer_of(own, (own->laneid % 4 * 2 + column) * 4 + holder)->right;
      for (int row = 0; row < 2; row++)
        for (int k = 0; k < 4; k++) sums[2 * row + column] += left[k / 2 * 4 + row * 2 + k % 2] * right[k];
    }
  }
}

static u32 transposed(Thread *own) {
  int row = own->laneid / 4, column = own->laneid % 4 * 2;
  u32 first = offer_of(own, column * 4 + row / 2)->word, second = offer_of(own, (column + 1) * 4 + row / 2)->word;
  return (first >> row % 2 * 16 & 0xFFFF) | second >> row % 2 * 16 << 16;
}

HOT static s32 extreme(Thread *own, int is_max) {
  s32 found = offer_of(own, 0)->word;
  for (int lane = 1; lane < WARP; lane++)
    if (((s32)offer_of(own, lane)->word > found) == is_max) found = offer_of(own, lane)->word;
  return found;
}

static u32 to_bf16(f32 value) {
  u32 bits = BITS(f32, u32, value);
  return isnan(value) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

HOT static void run_block(void (*kernel)(Thread *), Thread *threads, unsigned count) {
  memset(shared, 0xFF, shared_size);
  for (Thread *each = threads; each < threads + count; each++)
    each->resume = each->at_barrier = each->exchanges = each->warp_syncs = each->copy_groups = each->copy_count = 0;
  for (epoch++;; epoch++) {
    for (Thread *warp = threads; warp < threads + count; warp += WARP)
      for (int is_moving = 1; is_moving;) {
        is_moving = 0;
        for (Thread *each = warp; each < warp + WARP && each < threads + count; each++) {
          if (each->resume != EXITED && !each->at_barrier) kernel(each);
          is_moving |= each->resume != EXITED && !each->at_barrier;
        }
      }
    for (Thread *each = threads; each < threads + count; each++) {
      if (each->resume != threads->resume) fail("not all threads reach the same barrier");
      each->at_barrier = 0;
    }
    if (threads->resume == EXITED) return;
  }
}

// Blocks run from the last to the first, since a kernel that wrongly relies on their order would expect the other.
static void run_grid(void (*kernel)(Thread *), int registers, unsigned *grid, unsigned *block) {
  unsigned count = block[0] * block[1] * block[2], place[3];
  if (count > 1024 || grid[1] > 65535 || grid[2] > 65535 || shared_size > sizeof shared) fail("invalid launch");
  u64 *file = malloc(count * registers * sizeof(u64));
  Thread *threads = malloc(count * sizeof(Thread));
  memset(file, 0xFF, count * registers * sizeof(u64));
  for (unsigned at = 0; at < count; at++)
    threads[at] = (Thread){file + at * registers, {at % block[0], at / block[0] % block[1], at / block[0] / block[1]},
                           block, place, grid, at % WARP, at};
  for (place[2] = grid[2]; place[2]--;)
    for (place[1] = grid[1]; place[1]--;)
      for (place[0] = grid[0]; place[0]--;) run_block(kernel, threads, count);
  free(file), free(threads);
}

#define LAUNCHER(name, registers)                                                                          \
  void launch_##name(unsigned *grid, unsigned *block, unsigned size, void **given, int (*check)(char *, size_t)) { \
    shared_size = size, arguments = given, is_allocated = check, kernel_name = #name;                      \
    run_grid(kernel_##name, registers, grid, block);                                                       \
  }
