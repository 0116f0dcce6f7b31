// Stands in for the NVIDIA driver, or for NVRTC, as far as opening a GPU needs them. `hosts.rs` defines the capitals.

#include <stdlib.h>
#include <string.h>

#ifdef DRIVER

enum { INTEGRATED_ATTRIBUTE = 18, MAJOR_ATTRIBUTE = 75, MINOR_ATTRIBUTE = 76, SHARED_BYTES_ATTRIBUTE = 97 };

int cuDriverGetVersion(int *version) { *version = DRIVER; return 0; }
int cuInit(unsigned flags) { return INIT_STATUS; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = 0; return 0; }
int cuDeviceGetName(char *name, int room, int device) { strcpy(name, "Mock GPU"); return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = "context"; return 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { return 0; }
int cuCtxSetCurrent(void *context) { return 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { *free = *total = FREE_BYTES; return 0; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    switch (attribute) {
    case INTEGRATED_ATTRIBUTE: *value = INTEGRATED; break;
    case MAJOR_ATTRIBUTE: *value = CAPABILITY / 10; break;
    case MINOR_ATTRIBUTE: *value = CAPABILITY % 10; break;
    case SHARED_BYTES_ATTRIBUTE: *value = 99 << 10; break;
    default: *value = 48;
    }
    return 0;
}

#else

static const char LOG[] = "nvrtc: error: invalid value for --gpu-architecture (-arch)\n";
static const char OPTION[] = "--gpu-architecture=sm_";

int nvrtcVersion(int *major, int *minor) { *major = MAJOR; *minor = MINOR; return 0; }
int nvrtcCreateProgram(void **program, char *source, char *name, int count, char **texts, char **names) { return 0; }
int nvrtcDestroyProgram(void **program) { return 0; }
int nvrtcGetCUBINSize(void *program, size_t *size) { *size = 0; return 0; }
int nvrtcGetCUBIN(void *program, char *cubin) { return 0; }
int nvrtcGetProgramLogSize(void *program, size_t *size) { *size = sizeof LOG; return 0; }
int nvrtcGetProgramLog(void *program, char *log) { strcpy(log, LOG); return 0; }
const char *nvrtcGetErrorString(int status) { return "NVRTC_ERROR_INVALID_OPTION"; }

int nvrtcCompileProgram(void *program, int count, char **options) {
    for (int index = 0; index < count; index++) {
        int names_architecture = strncmp(options[index], OPTION, strlen(OPTION)) == 0;
        if (names_architecture && atoi(options[index] + strlen(OPTION)) > NEWEST_CAPABILITY) return 5;
    }
    return 0;
}

#endif
