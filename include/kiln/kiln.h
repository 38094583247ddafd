/* Runs .kiln files from C, and from any language that can call C. kiln/runtime.h, which it wraps,
 * has the details. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "kiln/export.h"

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN */
typedef struct kiln_engine kiln_engine;
typedef struct kiln_context kiln_context;

typedef enum {
  KILN_OK,
  KILN_INPUT_ERROR,
  KILN_UNSUPPORTED,
  KILN_PLATFORM_ERROR,
  KILN_OUT_OF_MEMORY,
  KILN_INTERNAL_ERROR
} kiln_status;

typedef enum {
  KILN_BOOL,
  KILN_UINT8,
  KILN_INT8,
  KILN_INT16,
  KILN_INT32,
  KILN_INT64,
  KILN_FLOAT16,
  KILN_BFLOAT16,
  KILN_FLOAT32,
  KILN_FLOAT64,
  KILN_FLOAT8_E4M3,
  KILN_FLOAT8_E5M2
} kiln_dtype;

typedef enum { KILN_INPUTS, KILN_OUTPUTS, KILN_WEIGHTS } kiln_role;

enum { KILN_HOST = -1, KILN_ANY_DEVICE = -2 };
enum { KILN_AUTOMATIC_BUDGET = -1, KILN_NO_BUDGET = -2 };

typedef struct {
  int32_t dtype; /* A kiln_dtype. */
  int32_t rank;
  const int64_t* shape;
  const int64_t* strides; /* NULL means row-major. */
  void* data;
  int32_t on_gpu;
} kiln_tensor;

/* Its pointers last as long as the engine. */
typedef struct {
  const char* name;
  int32_t dtype;
  int32_t rank;
  const int64_t *min, *typical, *max;
  int32_t is_int, is_written;
} kiln_port;

KILN_API const char* kiln_version(void);
/* The message of this thread's last failure. */
KILN_API const char* kiln_last_error(void);

KILN_API kiln_status kiln_load(const char* path, int device, int64_t weight_budget,
                               kiln_engine** engine);
KILN_API kiln_status kiln_load_bytes(const void* bytes, size_t count, int device,
                                     int64_t weight_budget, kiln_engine** engine);
/* Its contexts stay usable. */
KILN_API void kiln_engine_free(kiln_engine* engine);

KILN_API int kiln_device(const kiln_engine* engine);
/* What the user should be told, a line each. It lasts until this thread asks again. */
KILN_API const char* kiln_notes(const kiln_engine* engine);
KILN_API size_t kiln_port_count(const kiln_engine* engine, kiln_role role);
KILN_API kiln_status kiln_get_port(const kiln_engine* engine, kiln_role role, size_t position,
                                   kiln_port* port);

KILN_API kiln_status kiln_refit(kiln_engine* engine, const char* const* names,
                                const kiln_tensor* weights, size_t count);
KILN_API kiln_status kiln_refit_file(kiln_engine* engine, const char* safetensors_path);

KILN_API kiln_status kiln_context_new(const kiln_engine* engine, void* stream,
                                      kiln_context** context);
KILN_API void kiln_context_free(kiln_context* context);

/* Fills `outputs`. What they point to lasts until the context's next call has been made. */
KILN_API kiln_status kiln_run(kiln_context* context, const kiln_tensor* inputs, size_t input_count,
                              kiln_tensor* outputs, size_t output_count);
KILN_API kiln_status kiln_wait(kiln_context* context);
/* A checked call waits for its end, and an index out of range fails that call alone. */
KILN_API kiln_status kiln_set_checked(kiln_context* context, int is_checked);
/* Waits, and writes the elements to host memory in row-major order. */
KILN_API kiln_status kiln_read(kiln_context* context, const kiln_tensor* tensor, void* to,
                               size_t capacity);
KILN_API kiln_status kiln_reset_state(kiln_context* context);
KILN_API kiln_status kiln_seed(kiln_context* context, uint64_t seed);
/* NOLINTEND */

#ifdef __cplusplus
}
#endif
