/* Stands in for libcuda.so.1: it loads any module, and reports each launch instead of running it. */
#include <stdint.h>

void (*on_launch)(void *config, void **parameters);

int cuLaunchKernelEx(void *config, void *function, void **parameters, void **extra) {
    on_launch(config, parameters);
    return 0;
}

int cuPointerGetAttribute(uint64_t *value, int attribute, uint64_t pointer) { *value = pointer; return 0; }
int cuCtxGetCurrent(void **context) { *context = &on_launch; return 0; }
int cuModuleLoadData(void **module, void *image) { *module = image; return 0; }
int cuModuleGetFunction(void **function, void *module, char *name) { *function = module; return 0; }

/* Limits that every kernel meets: threads for a function, and shared memory for a device. */
int cuFuncGetAttribute(int *value, int attribute, void *function) { *value = 1024; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = 227 * 1024; return 0; }
