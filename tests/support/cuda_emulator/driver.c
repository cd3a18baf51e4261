// The part of CUDA's driver API that IREE calls. Device memory is host memory, and all work is done at once.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_CONTEXT = 201 };
enum { INVALID_PTX = 218, NOT_FOUND = 500, MOST_ALLOCATIONS = 4096 };
enum { COMPUTE_CAPABILITY_MAJOR = 75, COMPUTE_CAPABILITY_MINOR = 76 };
static const size_t MEMORY = (size_t)2 << 30;

typedef struct { char *start; size_t size; } Allocation;
static Allocation allocations[MOST_ALLOCATIONS];
static size_t used;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// Tests read these.
long graphs_instantiated, graphs_launched, kernels_launched_singly, allocations_made;

static __thread void *current_context;
int cuCtxSetCurrent(void *context) { return current_context = context, SUCCESS; }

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
  if (!current_context) return INVALID_CONTEXT;
  allocations_made++;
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
  kernels_launched_singly++;
  launch((unsigned[]){x, y, z}, (unsigned[]){width, height, depth}, shared, arguments, is_allocated);
  return SUCCESS;
}
int cuLaunchHostFunc(void *stream, void (*function)(void *), void *data) { return function(data), SUCCESS; }

// Graphs. The structures of parameters are those of CUDA 11.3, which IREE asks for.
typedef struct { Launch *launch; unsigned grid[3], block[3], shared; void **arguments, **extra; } KernelParameters;
typedef struct { char *target; size_t pitch; unsigned value, item_size; size_t width, height; } FillParameters;
typedef struct { size_t x, y, z, level; int memory_type; char *host, *device; void *array, *reserved; size_t pitch, height; } CopyEnd;
typedef struct { CopyEnd source, target; size_t width, height, depth; } CopyParameters;
enum { HOST_MEMORY = 1, MOST_ARGUMENTS = 128, MOST_DEPENDENCIES = 32 };

typedef struct Node {
  enum { EMPTY, KERNEL, FILL, COPY } kind;
  union { KernelParameters kernel; FillParameters fill; CopyParameters copy; };
  uint64_t values[MOST_ARGUMENTS];
  void *arguments[MOST_ARGUMENTS];
  struct Node *earlier, *dependencies[MOST_DEPENDENCIES];
  size_t dependency_count;
  long last_launch;
} Node;
typedef struct { Node *newest; int owners; } Graph;

int cuGraphCreate(Graph **graph) {
  *graph = calloc(1, sizeof(Graph));
  (*graph)->owners = 1;
  return SUCCESS;
}

int cuGraphAddEmptyNode(Node **node, Graph *graph, Node **dependencies, size_t count) {
  if (!current_context) return INVALID_CONTEXT;
  if (count > MOST_DEPENDENCIES) return INVALID_VALUE;
  Node *added = calloc(1, sizeof(Node));
  memcpy(added->dependencies, dependencies, count * sizeof(Node *));
  added->dependency_count = count;
  added->earlier = graph->newest;
  *node = graph->newest = added;
  return SUCCESS;
}

int cuGraphAddKernelNode(Node **node, Graph *graph, Node **dependencies, size_t count, KernelParameters *given) {
  // IREE puts the arguments, 8 bytes each, right after the pointers to them. A real driver knows the signature.
  size_t argument_count = (void **)given->arguments[0] - given->arguments;
  if (argument_count > MOST_ARGUMENTS || !given->grid[0] || !given->grid[1] || !given->grid[2]) return INVALID_VALUE;
  int status = cuGraphAddEmptyNode(node, graph, dependencies, count);
  if (status) return status;
  (*node)->kind = KERNEL;
  (*node)->kernel = *given;
  memcpy((*node)->values, given->arguments[0], argument_count * sizeof(uint64_t));
  for (size_t at = 0; at < argument_count; at++) (*node)->arguments[at] = &(*node)->values[at];
  return SUCCESS;
}

int cuGraphAddMemsetNode(Node **node, Graph *graph, Node **dependencies, size_t count, FillParameters *given) {
  int status = cuGraphAddEmptyNode(node, graph, dependencies, count);
  if (!status) (*node)->kind = FILL, (*node)->fill = *given;
  return status;
}

int cuGraphAddMemcpyNode(Node **node, Graph *graph, Node **dependencies, size_t count, CopyParameters *given) {
  int status = given->width ? cuGraphAddEmptyNode(node, graph, dependencies, count) : INVALID_VALUE;
  if (!status) (*node)->kind = COPY, (*node)->copy = *given;
  return status;
}

int cuGraphInstantiate(Graph **executable, Graph *graph) {
  graphs_instantiated++;
  graph->owners++;
  *executable = graph;
  return SUCCESS;
}

int cuGraphDestroy(Graph *graph) {
  if (--graph->owners) return SUCCESS;
  while (graph->newest) {
    Node *node = graph->newest;
    graph->newest = node->earlier;
    free(node);
  }
  return free(graph), SUCCESS;
}
int cuGraphExecDestroy(Graph *graph) { return cuGraphDestroy(graph); }

static char *address_of(CopyEnd *end, size_t size) {
  if (end->memory_type == HOST_MEMORY) return end->host + end->x;
  if (!is_allocated(end->device + end->x, size)) fputs("PTX emulator: a graph copies unallocated memory\n", stderr), abort();
  return end->device + end->x;
}

static void run_node(Node *node, long launch) {
  if (node->last_launch == launch) return;
  node->last_launch = launch;
  for (size_t at = node->dependency_count; at--;) run_node(node->dependencies[at], launch);
  if (node->kind == KERNEL) {
    node->kernel.launch(node->kernel.grid, node->kernel.block, node->kernel.shared, node->arguments, is_allocated);
  } else if (node->kind == COPY) {
    size_t size = node->copy.width;
    memmove(address_of(&node->copy.target, size), address_of(&node->copy.source, size), size);
  } else if (node->kind == FILL) {
    for (size_t at = 0; at < node->fill.width; at++)
      memcpy(node->fill.target + at * node->fill.item_size, &node->fill.value, node->fill.item_size);
  }
}

// The newest node runs as early as its dependencies allow, so that a missing one gives wrong results.
int cuGraphLaunch(Graph *graph) {
  long launch = ++graphs_launched;
  for (Node *node = graph->newest; node; node = node->earlier) run_node(node, launch);
  return SUCCESS;
}

int cuDeviceGetCount(int *count) { return *count = 1, SUCCESS; }
int cuDeviceGet(int *device, int index) { return *device = index, SUCCESS; }
int cuDeviceGetName(char *name, int size) { return snprintf(name, size, "PTX emulator"), SUCCESS; }
int cuDeviceGetUuid(char *uuid) { return memset(uuid, 1, 16), SUCCESS; }
int cuDeviceTotalMem_v2(size_t *size) { return *size = MEMORY, SUCCESS; }
int cuDriverGetVersion(int *version) { return *version = 12000, SUCCESS; }
// Any other attribute is a limit, or a feature that is present.
int cuDeviceGetAttribute(int *value, int attribute) {
  *value = attribute == COMPUTE_CAPABILITY_MAJOR ? 8 : attribute == COMPUTE_CAPABILITY_MINOR ? 0 : 99 << 10;
  return SUCCESS;
}
int cuGetErrorName(int error, const char **name) {
  return *name = error == OUT_OF_MEMORY     ? "CUDA_ERROR_OUT_OF_MEMORY"
                 : error == INVALID_CONTEXT ? "CUDA_ERROR_INVALID_CONTEXT"
                                            : "CUDA_ERROR_UNKNOWN", SUCCESS;
}
int cuGetErrorString(int error, const char **text) { return cuGetErrorName(error, text); }

static int make_handle(void **handle) { return *handle = &lock, SUCCESS; }
int cuDevicePrimaryCtxRetain(void **context) { return make_handle(context); }
static int do_nothing(void) { return SUCCESS; }

int cuGetProcAddress(const char *name, void **function) {
  *function = dlsym(dlopen("libcuda.so", RTLD_NOW | RTLD_NOLOAD), name);
  if (*function) return SUCCESS;
  int gives_handle = strstr(name, "Create") || strstr(name, "Retain");
  *function = gives_handle ? (void *)make_handle : (void *)do_nothing;
  return SUCCESS;
}
