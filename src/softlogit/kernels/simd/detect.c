/* Runtime dispatch. This file is compiled for the baseline instruction set, so any CPU runs it. */
#include <string.h>

#include "platform.h"
#include "primitives.h"

extern const Primitives softlogit_baseline[2], softlogit_avx2[2], softlogit_avx512[2];
extern const IntegerPrimitives softlogit_integer_avx2, softlogit_integer_avx512;

const Primitives *softlogit_get_primitives(const char *name) {
#ifdef HAS_X86_BUILDS
    if (!strcmp(name, "avx512") && supports_avx512()) return softlogit_avx512;
    if (!strcmp(name, "avx2") && supports_avx2()) return softlogit_avx2;
#endif
    return strcmp(name, "baseline") ? NULL : softlogit_baseline;
}

const IntegerPrimitives *softlogit_get_integer_primitives(const char *name) {
#ifdef HAS_X86_BUILDS
    if (!strcmp(name, "avx512") && supports_vnni()) return &softlogit_integer_avx512;
    if (!strcmp(name, "avx2") && supports_avx2()) return &softlogit_integer_avx2;
#endif
    (void)name;
    return NULL;
}
