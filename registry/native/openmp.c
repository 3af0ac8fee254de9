#define _GNU_SOURCE 1
#include "openmp.h"

#include <dlfcn.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>

#define MAX_RUNTIMES 16 /* each wheel may bring its own, under a name such as libgomp-a34b3233.so.1 */

typedef struct {
    int count;
    char *paths[MAX_RUNTIMES];
} runtimes;

static int note_runtime(struct dl_phdr_info *library, size_t size, void *state) {
    runtimes *found = state;
    const char *slash = strrchr(library->dlpi_name, '/'), *name = slash ? slash + 1 : library->dlpi_name;
    const int is_runtime = strstr(name, "libgomp") || strstr(name, "libomp") || strstr(name, "libiomp");
    if (is_runtime && (found->paths[found->count] = strdup(library->dlpi_name))) found->count++;
    return found->count == MAX_RUNTIMES;
}

/* Adds the runtime's places to `cores`, if the first of them is exactly `own`. */
static void add_places(void *runtime, const cpu_set_t *own, cpu_set_t *cores) {
    int (*count_places)(void) = dlsym(runtime, "omp_get_num_places");
    int (*count_cores)(int) = dlsym(runtime, "omp_get_place_num_procs");
    void (*list_cores)(int, int *) = dlsym(runtime, "omp_get_place_proc_ids");
    if (!count_places || !count_cores || !list_cores) return;
    cpu_set_t all;
    CPU_ZERO(&all);
    for (int place = 0, numbers[CPU_SETSIZE]; place < count_places(); place++) {
        const int count = count_cores(place);
        if (count > CPU_SETSIZE) return;
        list_cores(place, numbers);
        for (int k = 0; k < count; k++)
            if (numbers[k] < CPU_SETSIZE) CPU_SET(numbers[k], &all);
        if (!place && !CPU_EQUAL(&all, own)) return;
    }
    CPU_OR(cores, cores, &all);
}

int kr_cores_before_openmp(cpu_set_t *cores) {
    const int may_pin = getenv("OMP_PROC_BIND") || getenv("OMP_PLACES") || getenv("GOMP_CPU_AFFINITY") || getenv("KMP_AFFINITY");
    cpu_set_t own;
    if (!may_pin || sched_getaffinity(0, sizeof own, &own)) return 0;
    runtimes found = {0};
    dl_iterate_phdr(note_runtime, &found);
    CPU_ZERO(cores);
    for (int k = 0; k < found.count; k++) {
        void *runtime = dlopen(found.paths[k], RTLD_LAZY | RTLD_NOLOAD);
        free(found.paths[k]);
        if (!runtime) continue;
        add_places(runtime, &own, cores);
        dlclose(runtime);
    }
    /* A list in GOMP_CPU_AFFINITY may name cores that are not to be had, which the system drops. */
    const int pinned = CPU_COUNT(cores) && !sched_setaffinity(0, sizeof *cores, cores) && !sched_getaffinity(0, sizeof *cores, cores);
    sched_setaffinity(0, sizeof own, &own); /* also because LLVM's runtime pins a thread when it first asks */
    return pinned ? CPU_COUNT(cores) : 0;
}
