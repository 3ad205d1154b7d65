// Stands in for NVIDIA's driver, as far as Triton's loader and launcher use it. driver.py does the work.
#include <stdint.h>

enum { SUCCESS = 0, INVALID_CONTEXT = 201 };
enum { WARP_SIZE = 10, REGISTERS = 12, PROCESSORS = 16, MAJOR = 75, MINOR = 76, SHARED_BYTES = 97 };
enum { MAX_THREADS_PER_BLOCK = 0 };

// Set by driver.py. The hooks are cleared when Python exits.
int card_capability, card_shared_bytes, card_driver_version;
int (*card_load)(void **module, const void *cubin);
int (*card_unload)(void *module);
int (*card_launch)(const void *config, void *module, void **parameters);

static __thread void *context;

int cuDriverGetVersion(int *version) { *version = card_driver_version; return SUCCESS; }
int cuGetErrorString(int code, const char **text) { *text = "the simulated card refused this"; return SUCCESS; }
int cuDeviceGetCount(int *count) { *count = 1; return SUCCESS; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return SUCCESS; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  switch (attribute) {
    case WARP_SIZE: *value = 32; break;
    case REGISTERS: *value = 65536; break;
    case PROCESSORS: *value = 132; break;
    case MAJOR: *value = card_capability / 10; break;
    case MINOR: *value = card_capability % 10; break;
    case SHARED_BYTES: *value = card_shared_bytes; break;
    default: *value = 1;
  }
  return SUCCESS;
}

int cuDevicePrimaryCtxRetain(void **found, int device) { *found = &card_capability; return SUCCESS; }
int cuCtxGetCurrent(void **found) { *found = context; return SUCCESS; }
int cuCtxSetCurrent(void *wanted) { context = wanted; return SUCCESS; }
int cuCtxGetDevice(int *device) { *device = 0; return context ? SUCCESS : INVALID_CONTEXT; }

// A module holds one kernel, so one handle serves for both.
int cuModuleLoadData(void **module, const void *cubin) { return context ? card_load(module, cubin) : INVALID_CONTEXT; }
int cuModuleGetFunction(void **function, void *module, const char *name) { *function = module; return SUCCESS; }
int cuModuleUnload(void *module) { return card_unload ? card_unload(module) : SUCCESS; }

int cuFuncGetAttribute(int *value, int attribute, void *function) {
  *value = attribute == MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return SUCCESS;
}

int cuLaunchKernelEx(const void *config, void *function, void **parameters, void **extra) {
  return context ? card_launch(config, function, parameters) : INVALID_CONTEXT;
}

int cuPointerGetAttribute(uint64_t *value, int attribute, uint64_t pointer) { *value = pointer; return SUCCESS; }
int cuStreamIsCapturing(void *stream, int *capturing) { *capturing = 0; return SUCCESS; }

#define IGNORED(name) int name() { return SUCCESS; }
IGNORED(cuInit)
IGNORED(cuCtxGetLimit)
IGNORED(cuCtxSetLimit)
IGNORED(cuFuncSetAttribute)
IGNORED(cuFuncSetCacheConfig)
IGNORED(cuOccupancyMaxActiveClusters)
IGNORED(cuTensorMapEncodeIm2col)
IGNORED(cuTensorMapEncodeTiled)
