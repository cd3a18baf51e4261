// The part of CUDA's driver API that IREE calls. Device memory is host memory, and all work is done at once.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, OUT_OF_MEMORY = 2, INVALID_PTX = 218, NOT_FOUND = 500, MOST_ALLOCATIONS = 4096 };
enum { COMPUTE_CAPABILITY_MAJOR = 75, COMPUTE_CAPABILITY_MINOR = 76 };
static const size_t MEMORY = (size_t)2 << 30;

typedef struct { char *start; size_t size; } Allocation;
static Allocation allocations[MOST_ALLOCATIONS];
static size_t used;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int remember(void *start, size_t size) {
  pthread_mutex_lock(&lock);
  int at = 0;
  while (at < MOST_ALLOCATIONS && allocations[at].start) at++;
  int fits = at < MOST_ALLOCATIONS && used + size <= MEMORY;
  if (fits) allocations[at].size = size, allocations[at].start = start, used += size;
  pthread_mutex_unlock(&lock);
  return fits ? SUCCESS : OUT_OF_MEMORY;
}

static int forget(void *start) {
  pthread_mutex_lock(&lock);
  for (int at = 0; at < MOST_ALLOCATIONS; at++)
    if (allocations[at].start == start) used -= allocations[at].size, allocations[at] = (Allocation){0};
  pthread_mutex_unlock(&lock);
  return SUCCESS;
}

static int is_allocated(char *start, size_t size) {
  for (int at = 0; at < MOST_ALLOCATIONS; at++)
    if (start >= allocations[at].start && start + size <= allocations[at].start + allocations[at].size) return 1;
  return 0;
}

int cuMemAlloc(void **memory, size_t size) {
  if (size > MEMORY || posix_memalign(memory, 256, size)) return OUT_OF_MEMORY;
  if (remember(*memory, size)) return free(*memory), OUT_OF_MEMORY;
  memset(*memory, 0xFF, size);  // As floats, these are NaN.
  return SUCCESS;
}
int cuMemFree(void *memory) { return forget(memory), free(memory), SUCCESS; }
int cuMemAllocManaged(void **memory, size_t size) { return cuMemAlloc(memory, size); }
int cuMemAllocFromPoolAsync(void **memory, size_t size) { return cuMemAlloc(memory, size); }
int cuMemHostAlloc(void **memory, size_t size) { return cuMemAlloc(memory, size); }
int cuMemFreeAsync(void *memory) { return cuMemFree(memory); }
int cuMemFreeHost(void *memory) { return cuMemFree(memory); }
int cuMemHostRegister(void *memory, size_t size) { return remember(memory, size); }
int cuMemHostUnregister(void *memory) { return forget(memory); }
int cuMemHostGetDevicePointer(void **device, void *host) { return *device = host, SUCCESS; }
int cuMemcpyAsync(void *to, void *from, size_t size) { return memmove(to, from, size), SUCCESS; }
int cuMemcpyHtoDAsync(void *to, void *from, size_t size) { return memmove(to, from, size), SUCCESS; }

#define MEMSET(bits)                                                             \
  int cuMemsetD##bits##Async(uint##bits##_t *to, uint##bits##_t value, size_t count) { \
    while (count--) *to++ = value;                                               \
    return SUCCESS;                                                              \
  }
MEMSET(8) MEMSET(16) MEMSET(32)

int cuModuleLoadDataEx(void **module, const char *ptx) {
  unsigned long hash = 0;
  for (const char *at = ptx; *at; at++) hash = hash * 1099511628211 + *at;
  char library[4096], command[8192];
  snprintf(library, sizeof library, "%s/%lx.so", getenv("PTX_FOLDER"), hash);
  snprintf(command, sizeof command, "%s '%s'", getenv("PTX_TRANSLATOR"), library);
  if (access(library, F_OK)) {
    FILE *translator = popen(command, "w");
    fputs(ptx, translator), pclose(translator);
  }
  return (*module = dlopen(library, RTLD_NOW)) ? SUCCESS : INVALID_PTX;
}

int cuModuleGetFunction(void **function, void *module, const char *name) {
  char symbol[1024];
  snprintf(symbol, sizeof symbol, "launch_%s", name);
  return (*function = dlsym(module, symbol)) ? SUCCESS : NOT_FOUND;
}

typedef void Launch(unsigned *grid, unsigned *block, unsigned shared, void **arguments, int (*)(char *, size_t));
int cuLaunchKernel(Launch *launch, unsigned x, unsigned y, unsigned z, unsigned width, unsigned height, unsigned depth,
                   unsigned shared, void *stream, void **arguments) {
  launch((unsigned[]){x, y, z}, (unsigned[]){width, height, depth}, shared, arguments, is_allocated);
  return SUCCESS;
}
int cuLaunchHostFunc(void *stream, void (*function)(void *), void *data) { return function(data), SUCCESS; }

int cuDeviceGetCount(int *count) { return *count = 1, SUCCESS; }
int cuDeviceGet(int *device, int index) { return *device = index, SUCCESS; }
int cuDeviceGetName(char *name, int size) { return snprintf(name, size, "PTX emulator"), SUCCESS; }
int cuDeviceGetUuid(char *uuid) { return memset(uuid, 1, 16), SUCCESS; }
int cuDeviceTotalMem_v2(size_t *size) { return *size = MEMORY, SUCCESS; }
int cuDriverGetVersion(int *version) { return *version = 12000, SUCCESS; }
// Any other attribute is a limit, or a feature that is present.
int cuDeviceGetAttribute(int *value, int attribute) {
  *value = attribute == COMPUTE_CAPABILITY_MAJOR ? 8 : attribute == COMPUTE_CAPABILITY_MINOR ? 0 : 48 << 10;
  return SUCCESS;
}
int cuGetErrorName(int error, const char **name) {
  return *name = error == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_UNKNOWN", SUCCESS;
}
int cuGetErrorString(int error, const char **text) { return cuGetErrorName(error, text); }

static int make_handle(void **handle) { return *handle = &lock, SUCCESS; }
static int do_nothing(void) { return SUCCESS; }
static int refuse(void) { return NOT_FOUND; }

int cuGetProcAddress(const char *name, void **function) {
  *function = dlsym(dlopen("libcuda.so", RTLD_NOW | RTLD_NOLOAD), name);
  if (*function) return SUCCESS;
  int gives_handle = strstr(name, "Create") || strstr(name, "Retain");
  *function = strstr(name, "Graph") ? (void *)refuse : gives_handle ? (void *)make_handle : (void *)do_nothing;
  return SUCCESS;
}
