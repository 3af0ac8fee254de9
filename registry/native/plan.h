/* A launch plan: the kernels that one call runs, each with its argument struct filled in.
 *
 * A bound call and a graph's run are plans whose addresses are fixed. The plan of an eager call is
 * relocatable: its patches say which words of the structs come from each call's own arrays. */
#ifndef KR_PLAN_H
#define KR_PLAN_H

#include "device.h"

/* How long a launch may take. A tiny one is over sooner than another thread could use the GIL, and keeps
 * it. Only a long one is watched for signals, which costs about 0.1 us. A formula is judged by its size,
 * and a plan is also brief once it has run that fast. */
enum kr_length { KR_LONG, KR_BRIEF, KR_TINY };

/* Sets one word of a step's struct to a slot's value plus an offset. A plan's patches are in step order. */
typedef struct {
    kr_i64 step, word, slot, offset;
} kr_patch;

typedef struct {
    kr_entry entry;
    PyObject *symbol;
    PyObject *storage; /* the bytes object that `arguments` points into */
    PyObject *format;  /* a character for each word, `P` for a pointer; null for a formula's frame */
    const kr_i64 *arguments;
    int words, operands;
    const kr_patch *patches;
    int patch_count;
    _Atomic enum kr_length length;
} kr_step;

typedef struct {
    PyObject_HEAD
    PyObject *symbol;
    PyObject *held;      /* everything that the steps point into */
    PyObject *device;    /* null for the CPU, or where it runs unless told otherwise */
    PyObject *claims;    /* null, or a tuple of a (storage, whether it is written) for the device to claim */
    PyObject *result;
    kr_step *steps;
    Py_ssize_t count;
    _Atomic enum kr_length length;
} kr_plan;

/* An operand is known for a number by its pointing at itself. Keeps that so in a copy of the step's struct. */
static inline void kr_keep_numbers_inside(const kr_step *step, kr_i64 *words) {
    for (int k = 0; k < step->operands; k++) {
        const kr_operand *before = (const kr_operand *)((const kr_space *)step->arguments + 1) + k;
        kr_operand *after = (kr_operand *)((kr_space *)words + 1) + k;
        if (before->data == (const char *)&before->number) after->data = (char *)&after->number;
    }
}

/* A plan with room for so many steps, which are then appended. */
kr_plan *kr_new_plan(PyObject *symbol, PyObject *held, Py_ssize_t steps);
void kr_append_step(kr_plan *plan, const kr_step *step);
/* A plan of one step, whose references it takes anew, or with a null `arguments`, of none. */
kr_plan *kr_plan_of(kr_step step, PyObject *held, PyObject *device);
/* `slots` is null unless the plan is relocatable, and `device` is null for the plan's own. Returns -1 with
 * an exception set if a kernel fails. A relocatable plan may also return KR_DECLINED. */
int kr_run_plan(kr_plan *plan, const kr_i64 *slots, PyObject *device);
enum kr_length kr_length_of(const kr_launcher *launcher, const kr_frame *frame);

#endif
