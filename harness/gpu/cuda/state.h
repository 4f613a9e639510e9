/* A CUDA runtime without a GPU. Libraries that load after it take its symbols in place of the real runtime's. */
#include <driver_types.h>
#include <stdlib.h>

/* runtime.py has the same fields, and says what each means. */
extern struct State {
  size_t capacity, used, most_used, host_ram, pinned, most_pinned, frees;
  int capability, without_values;
  double host_time, pinned_rate, pageable_rate;
  void (*on_sync)(void);
} sim;

/* In a dry run torch's CUDA code runs for its checks, allocations and syncs. The CPU writes the values afterwards. */
extern __thread int dry, last_error;

void wait_for_device(void);

#define SUCCEEDS(name) int name() { return cudaSuccess; }
#define GIVES(name, type, value) int name(type *out) { *out = (type)(value); return cudaSuccess; }
