/* As much of NVIDIA's libcuda.so.1 as a worker asks. It has three GPUs, and no context until
   `use` makes one. Any call that would make a context, or unbalance one, aborts the process. */
#include <stdlib.h>

enum { NOT_INITIALIZED = 3, INVALID_CONTEXT = 201, ILLEGAL_ADDRESS = 700, LAUNCH_FAILED = 719 };
enum { GPUS = 3 };
static struct context { int users, status; } contexts[GPUS];
static __thread struct context *current;
static int is_initialized;

/* What a library such as CuPy leaves behind. `status` is what a query then gives. */
void use(int device, int status) {
    is_initialized = 1;
    if (contexts[device].users > 1 || current) abort();
    contexts[device] = (struct context){1, status};
}

int cuDeviceGetCount(int *count) {
    if (!is_initialized) return NOT_INITIALIZED;
    *count = GPUS;
    return 0;
}

int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return 0;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    /* Any call may give an earlier launch's error in place of its answer. */
    if (contexts[device].status == LAUNCH_FAILED) return LAUNCH_FAILED;
    *flags = 0;
    *active = contexts[device].users > 0;
    return 0;
}

int cuDevicePrimaryCtxRetain(struct context **context, int device) {
    if (!contexts[device].users++) abort();
    *context = &contexts[device];
    return 0;
}

int cuDevicePrimaryCtxRelease_v2(int device) {
    if (!--contexts[device].users) abort();
    return 0;
}

int cuCtxPushCurrent_v2(struct context *context) {
    current = context;
    return 0;
}

int cuCtxPopCurrent_v2(struct context **context) {
    if (context) *context = current;
    current = NULL;
    return 0;
}

int cuStreamQuery(void *stream) {
    if (stream) abort();
    return current ? current->status : INVALID_CONTEXT;
}

int cuGetErrorString(int status, const char **text) {
    *text = status == ILLEGAL_ADDRESS ? "an illegal memory access was encountered" : NULL;
    return !*text;
}
