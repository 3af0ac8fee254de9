/* What device.cu exports. cffi reads this file too, so it holds nothing but declarations.
 * Handles and addresses travel as integers. An int result is a cudaError_t. */
const char *kr_error_name(int status);
const char *kr_error_text(int status);

int kr_count_devices(int *count);
int kr_get_device(int *device);
int kr_set_device(int device);
int kr_finish_device(int device);

int kr_create_stream(int device, uintptr_t *stream);
int kr_destroy_stream(int device, uintptr_t stream);
int kr_finish_stream(int device, uintptr_t stream);
int kr_wait_for_stream(int device, uintptr_t stream, int other_device, uintptr_t other);

int kr_create_event(int device, uintptr_t *event);
int kr_destroy_event(int device, uintptr_t event);
int kr_record_event(int device, uintptr_t stream, uintptr_t event);
int kr_query_event(int device, uintptr_t event, int *done);

int kr_create_pool(int device, uintptr_t *pool);
int kr_allocate(int device, uintptr_t stream, uintptr_t pool, size_t bytes, uintptr_t *address);
int kr_free(int device, uintptr_t stream, uintptr_t address);
int kr_measure_memory(int device, size_t *available, size_t *total);
int kr_allocate_pinned(int device, size_t bytes, uintptr_t *address);

int kr_upload(int device, uintptr_t stream, uintptr_t to, uintptr_t from, size_t bytes, uintptr_t slot, uintptr_t event);
int kr_download(int device, uintptr_t stream, uintptr_t to, uintptr_t from, size_t bytes);
int kr_copy(int device, uintptr_t stream, uintptr_t to, uintptr_t from, size_t bytes, int from_device);

/* Each pair is a kernel's entry and the address of its arguments. */
int kr_launch(int device, uintptr_t stream, const uintptr_t *pairs, size_t count, uintptr_t scratch, size_t scratch_bytes);
