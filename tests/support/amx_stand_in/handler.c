// Carries out the instruction that follows a ud2, as Intel's manual defines it. What would fault there aborts here.
#define _GNU_SOURCE
#include <errno.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

int is_permitted = 1;
_Atomic long products;

typedef struct {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
} Shapes;

static __thread Shapes shapes;
static __thread uint8_t tiles[8][16][64];
static struct sigaction earlier_handler;

// The general registers, in the order of their encodings.
static const int REGISTERS[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
enum { NO_PREFIX, PREFIX_66, PREFIX_F3, PREFIX_F2 };

static void require(int condition, const char *rule) {
  if (condition) return;
  fprintf(stderr, "AMX stand-in: %s\n", rule);
  abort();
}

static void use(int tile) {
  require(is_permitted, "a tile is used only with permission");
  require(shapes.palette == 1 && tile < 8 && shapes.rows[tile], "a tile is configured before its use");
}

static void configure(const uint8_t *address) {
  memcpy(&shapes, address, sizeof shapes);
  require(shapes.palette == 1 && !shapes.start_row, "the palette is 1");
  for (int at = 0; at < 14; at++) require(!shapes.reserved[at], "reserved bytes are zero");
  for (int tile = 0; tile < 16; tile++) {
    require(shapes.rows[tile] <= (tile < 8 ? 16 : 0), "eight tiles have up to 16 rows");
    require(shapes.row_bytes[tile] <= 64 && !shapes.rows[tile] == !shapes.row_bytes[tile], "a row has 1 to 64 bytes");
  }
  memset(tiles, 0, sizeof tiles);
}

// tdpbsud: signed bytes on the left, and unsigned ones on the right.
static void multiply(int sums, int left, int right) {
  use(sums), use(left), use(right);
  require(sums != left && sums != right && left != right, "a product's three tiles differ");
  require(shapes.rows[sums] == shapes.rows[left] && shapes.row_bytes[sums] == shapes.row_bytes[right] &&
              shapes.row_bytes[left] == 4 * shapes.rows[right],
          "a product's shapes agree");
  for (int row = 0; row < shapes.rows[sums]; row++) {
    int32_t totals[16];
    memcpy(totals, tiles[sums][row], sizeof totals);
    for (int column = 0; column < shapes.row_bytes[sums] / 4; column++)
      for (int input = 0; input < shapes.row_bytes[left]; input++)
        totals[column] += (int8_t)tiles[left][row][input] * tiles[right][input / 4][4 * column + input % 4];
    memcpy(tiles[sums][row], totals, sizeof totals);
  }
  products++;
}

// Returns the address of the next instruction.
static const uint8_t *tile_instruction(const uint8_t *code, const greg_t *registers) {
  require(code[0] == 0xC4 && (code[1] & 31) == 2, "the instruction is in VEX's map 0F38");
  int index_extension = code[1] & 0x40 ? 0 : 8;
  int base_extension = code[1] & 0x20 ? 0 : 8;
  int prefix = code[2] & 3;
  int third_tile = ~code[2] >> 3 & 15;
  int opcode = code[3];
  int mode = code[4] >> 6;
  int tile = code[4] >> 3 & 7;
  int base = code[4] & 7;
  code += 5;

  if (mode == 3) {
    if (opcode == 0x5E && prefix == PREFIX_F3) {
      multiply(tile, base, third_tile);
    } else if (opcode == 0x49 && prefix == PREFIX_F2) {  // tilezero
      use(tile);
      memset(tiles[tile], 0, sizeof tiles[tile]);
    } else {
      require(opcode == 0x49 && prefix == NO_PREFIX, "the instruction is known");  // tilerelease
      shapes.palette = 0;
    }
    return code;
  }

  long stride = 0;
  if (base == 4) {  // A SIB byte follows.
    int index = (*code >> 3 & 7) + index_extension;
    if (index != 4) stride = registers[REGISTERS[index]] << (*code >> 6);
    base = *code++ & 7;
  }
  require(mode == 1 || (mode == 0 && base != 5), "a displacement has one byte at most");
  uint8_t *address = (uint8_t *)registers[REGISTERS[base + base_extension]];
  if (mode == 1) address += (int8_t)*code++;

  if (opcode == 0x49 && prefix == NO_PREFIX) {  // ldtilecfg
    configure(address + stride);
    return code;
  }
  require(opcode == 0x4B && (prefix == PREFIX_F2 || prefix == PREFIX_F3), "the instruction is known");
  use(tile);
  for (int row = 0; row < shapes.rows[tile]; row++, address += stride) {
    if (prefix == PREFIX_F2) memcpy(tiles[tile][row], address, shapes.row_bytes[tile]);  // tileloadd
    if (prefix == PREFIX_F3) memcpy(address, tiles[tile][row], shapes.row_bytes[tile]);  // tilestored
  }
  return code;
}

static void handle(int signal, siginfo_t *info, void *context) {
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  const uint8_t *code = (const uint8_t *)registers[REG_RIP];
  require(code[0] == 0x0F && code[1] == 0x0B, "only ud2 traps");
  code += 2;
  if (code[0] == 0x0F && code[1] == 0x05) {
    require(registers[REG_RAX] == 158 && registers[REG_RDI] == 0x1023 && registers[REG_RSI] == 18,
            "the system call is arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)");
    registers[REG_RAX] = is_permitted ? 0 : -EOPNOTSUPP;
    registers[REG_RIP] = (greg_t)(code + 2);
  } else {
    registers[REG_RIP] = (greg_t)tile_instruction(code, registers);
  }
}

void install(void) {
  struct sigaction action = {.sa_sigaction = handle, .sa_flags = SA_SIGINFO};
  sigaction(SIGILL, &action, &earlier_handler);
}

void uninstall(void) { sigaction(SIGILL, &earlier_handler, NULL); }
