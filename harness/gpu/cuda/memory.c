/* The device's memory and pinned memory are both the host's. A page that is never touched takes none of it. */
#include <string.h>
#include <sys/mman.h>

#include "state.h"

/* A block's size is written in the page before it. */
enum { HEADER = 4096 };

static char *map(size_t size) {
  char *start = mmap(0, HEADER + size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  *(size_t *)start = size;
  return start + HEADER;
}

static size_t size_of(char *block) { return *(size_t *)(block - HEADER); }

static size_t unmap(char *block) {
  size_t size = size_of(block);
  munmap(block - HEADER, HEADER + size);
  return size;
}

int cudaMalloc(char **out, size_t size) {
  if (sim.used + size > sim.capacity) return last_error = cudaErrorMemoryAllocation;
  *out = map(size);
  if (!sim.without_values) memset(*out, 0xff, size); /* What nobody has written reads as NaN. */
  sim.used += size;
  if (sim.used > sim.most_used) sim.most_used = sim.used;
  return cudaSuccess;
}

/* It does not call `on_sync`, since torch's allocator holds its lock here. */
int cudaFree(char *block) {
  if (!block) return cudaSuccess;
  wait_for_device();
  sim.frees++;
  sim.used -= unmap(block);
  return cudaSuccess;
}

int cudaMemGetInfo(size_t *unused, size_t *total) {
  *unused = sim.capacity > sim.used ? sim.capacity - sim.used : 0;
  *total = sim.capacity;
  return cudaSuccess;
}

static struct Pinned { char *block; struct Pinned *next; } *pinned;

int cudaHostAlloc(char **out, size_t size) {
  if (sim.pinned + size > sim.host_ram) return last_error = cudaErrorMemoryAllocation;
  struct Pinned *entry = malloc(sizeof *entry);
  *entry = (struct Pinned){*out = map(size), pinned};
  pinned = entry;
  sim.pinned += size;
  if (sim.pinned > sim.most_pinned) sim.most_pinned = sim.pinned;
  return cudaSuccess;
}

int cudaFreeHost(char *block) {
  for (struct Pinned **link = &pinned; *link; link = &(*link)->next) {
    struct Pinned *entry = *link;
    if (entry->block != block) continue;
    *link = entry->next;
    free(entry);
    sim.pinned -= unmap(block);
    return cudaSuccess;
  }
  return last_error = cudaErrorInvalidValue;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *out, char *address) {
  *out = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
  for (struct Pinned *entry = pinned; entry; entry = entry->next)
    if (entry->block <= address && address < entry->block + size_of(entry->block)) out->type = cudaMemoryTypeHost;
  return cudaSuccess;
}

int cudaMemsetAsync(void *to, int value, size_t size) {
  if (!dry) memset(to, value, size);
  return cudaSuccess;
}
