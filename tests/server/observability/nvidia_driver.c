/* Stands in for libcuda.so.1 and libnvidia-ml.so.1, with three GPUs.
 * GPU n has the UUID whose bytes are all 0xnn, from 1. GPU 2 reports no power or energy.
 * Files in $DRIVER_STATE change it: "energy" holds millijoules, and "hang" and "lost" act on GPU 2.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, DRIVER_NOT_LOADED = 9, GPU_IS_LOST = 15 };
typedef unsigned long long u64;

static long long state(const char *name) {
  char path[4096];
  long long value = 0;
  snprintf(path, sizeof path, "%s/%s", getenv("DRIVER_STATE"), name);
  FILE *file = fopen(path, "r");
  if (!file) return -1;
  if (fscanf(file, "%lld", &value) != 1) value = 0;
  fclose(file);
  return value;
}

/* CUDA numbers the GPUs from the fastest, which here is the reverse of their UUIDs' order. */
static int visible(int *gpus) {
  const char *given = getenv("CUDA_VISIBLE_DEVICES");
  char *list = strdup(given ? given : "0,1,2");
  int count = 0;
  for (char *word = strtok(list, ","); word; word = strtok(NULL, ","))
    gpus[count++] = strncmp(word, "GPU-", 4) ? 3 - atoi(word) : word[4] - '0';
  free(list);
  return count;
}

int cuInit(unsigned flags) { return OK; }
int cuDeviceGetCount(int *count) { int gpus[3]; *count = visible(gpus); return OK; }
int cuDeviceGet(int *device, int index) { int gpus[3]; visible(gpus); *device = gpus[index]; return OK; }
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, 0x11 * device, 16); return OK; }

int nvmlInitWithFlags(unsigned flags) { return state("no_driver") < 0 ? OK : DRIVER_NOT_LOADED; }

int nvmlDeviceGetHandleByUUID(const char *uuid, long *gpu) {
  if (strlen(uuid) != 40 || strncmp(uuid, "GPU-", 4)) return NOT_FOUND;
  *gpu = uuid[4] - '0';
  while (*gpu == 2 && state("hang") >= 0) usleep(10000);
  return *gpu == 2 && state("lost") >= 0 ? GPU_IS_LOST : OK;
}

int nvmlDeviceGetUtilizationRates(long gpu, unsigned *rates) {
  rates[0] = 25 * gpu;
  rates[1] = 99;
  return OK;
}

struct memory { unsigned version; u64 total, reserved, free, used; };

int nvmlDeviceGetMemoryInfo_v2(long gpu, struct memory *memory) {
  *memory = (struct memory){memory->version, 80ULL << 30, 1ULL << 30, 9, (u64)gpu << 32};
  return OK;
}

int nvmlDeviceGetPowerUsage(long gpu, unsigned *milliwatts) {
  *milliwatts = 123500;
  return gpu == 2 ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetPowerManagementLimit(long gpu, unsigned *milliwatts) {
  *milliwatts = 700000;
  return gpu == 2 ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetTotalEnergyConsumption(long gpu, u64 *millijoules) {
  *millijoules = state("energy");
  return gpu == 2 ? NOT_SUPPORTED : OK;
}
