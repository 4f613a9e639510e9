/* Streams, events and copies. All work is done at once, and only the time at which it would end is kept. */
#include <math.h>
#include <string.h>

#include "state.h"

int cudaPointerGetAttributes(struct cudaPointerAttributes *out, const void *address);

/* Kernels and the copies in each direction have an engine each. A stream or an event is the time at which it is done. */
enum Engine { KERNELS, TO_DEVICE, TO_HOST };
static double engines[3], default_stream;

/* The driver takes a pageable source of up to this size at once. For a larger one the host waits. */
enum { STAGED_AT_ONCE = 64 << 10 };

static double *done(double *stream) { return (size_t)stream > (size_t)cudaStreamPerThread ? stream : &default_stream; }

static double enqueue(double *stream, enum Engine engine, double seconds) {
  double start = fmax(sim.host_time, fmax(*done(stream), engines[engine]));
  return *done(stream) = engines[engine] = start + seconds;
}

static int wait_until(double time) {
  sim.host_time = fmax(sim.host_time, time);
  sim.on_sync();
  return cudaSuccess;
}

void sim_run_kernel(double *stream, double seconds) { enqueue(stream, KERNELS, seconds); }
double sim_device_time(void) { return fmax(engines[KERNELS], fmax(engines[TO_DEVICE], engines[TO_HOST])); }
void wait_for_device(void) { sim.host_time = fmax(sim.host_time, sim_device_time()); }

int cudaDeviceSynchronize() { return wait_until(sim_device_time()); }
int cudaStreamSynchronize(double *stream) { return wait_until(*done(stream)); }
int cudaEventSynchronize(double *event) { return wait_until(*event); }
int cudaStreamQuery(double *stream) { return *done(stream) > sim.host_time ? cudaErrorNotReady : cudaSuccess; }
int cudaEventQuery(double *event) { return *event > sim.host_time ? cudaErrorNotReady : cudaSuccess; }

GIVES(cudaStreamCreateWithPriority, double *, calloc(1, sizeof(double)))
GIVES(cudaEventCreateWithFlags, double *, calloc(1, sizeof(double)))
int cudaEventDestroy(double *event) { free(event); return cudaSuccess; }
int cudaEventRecord(double *event, double *stream) { *event = fmax(sim.host_time, *done(stream)); return cudaSuccess; }
int cudaEventRecordWithFlags(double *event, double *stream) { return cudaEventRecord(event, stream); }
int cudaEventElapsedTime(float *ms, double *start, double *end) { *ms = (*end - *start) * 1e3; return cudaSuccess; }
int cudaStreamWaitEvent(double *stream, double *event) { *done(stream) = fmax(*done(stream), *event); return cudaSuccess; }

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { *least = 0, *greatest = -5; return cudaSuccess; }
int cudaStreamIsCapturing(void *stream, int *status) { *status = cudaStreamCaptureStatusNone; return cudaSuccess; }
int cudaStreamGetCaptureInfo(void *stream, int *status) { return cudaStreamIsCapturing(stream, status); }
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)

static void charge_copy(const void *on_host, size_t size, enum Engine engine, double *stream) {
  struct cudaPointerAttributes memory;
  cudaPointerGetAttributes(&memory, on_host);
  int is_pinned = memory.type == cudaMemoryTypeHost;
  double end = enqueue(stream, engine, size / (is_pinned ? sim.pinned_rate : sim.pageable_rate));
  if (!is_pinned && (engine == TO_HOST || size > STAGED_AT_ONCE)) sim.host_time = end;
}

int cudaMemcpyAsync(void *to, void *from, size_t size, enum cudaMemcpyKind kind, double *stream) {
  if (kind == cudaMemcpyHostToDevice) charge_copy(from, size, TO_DEVICE, stream);
  if (kind == cudaMemcpyDeviceToHost) charge_copy(to, size, TO_HOST, stream);
  /* A dry run must leave an operator's inputs as they are, and large tensors without values untouched. */
  int is_left_out = dry && (kind == cudaMemcpyDeviceToDevice || (sim.without_values && size > 1 << 20));
  if (!is_left_out) memmove(to, from, size);
  return cudaSuccess;
}

int cudaMemcpy(void *to, void *from, size_t size, enum cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, size, kind, 0);
  return cudaStreamSynchronize(0);
}
