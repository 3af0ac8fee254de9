/* Reads a kr_arg_value (registry/tensor/arg_value.py), after its declaration. */

/* Whether a sample's value is non-zero, in any dtype. -0 is zero and NaN is not. */
KR_INLINE int kr_is_set(const kr_arg_value *value, kr_i64 sample) {
    if (!value->values) return value->constant != 0;
    const kr_u8 *bytes = (const kr_u8 *)value->values + sample * value->stride;
    int bits = bytes[value->size - 1] & (value->is_real ? 0x7f : 0xff);
    for (int k = 0; k < value->size - 1; k++) bits |= bytes[k];
    return bits != 0;
}
