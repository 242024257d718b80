/* All C code that depends on the compiler, the operating system or the processor. */
#ifndef SOFTLOGIT_PLATFORM_H
#define SOFTLOGIT_PLATFORM_H

#ifdef _OPENMP
#include <omp.h>
#define OPENMP_VERSION _OPENMP
#define pause_openmp_threads() ((void)omp_pause_resource_all(omp_pause_soft))
#define wait_at_barrier() do { _Pragma("omp barrier") } while (0)
#else
#define OPENMP_VERSION 0
#define omp_get_max_threads() 1
#define omp_get_num_procs() 1
#define omp_get_num_threads() 1
#define omp_get_thread_num() 0
#define omp_get_dynamic() 0
#define omp_set_dynamic(is_enabled) ((void)0)
#define pause_openmp_threads() ((void)0)
#define wait_at_barrier() ((void)0)
#endif

#ifdef _WIN32
/* These are declared here because <windows.h> has names, such as INT32, that primitives.h uses. */
__declspec(dllimport) int QueryPerformanceCounter(long long *ticks);
__declspec(dllimport) int QueryPerformanceFrequency(long long *ticks_per_second);

static inline double get_monotonic_seconds(int is_coarse) {
    long long timestamp, frequency;
    (void)is_coarse;
    QueryPerformanceCounter(&timestamp);
    QueryPerformanceFrequency(&frequency);
    return (double)timestamp / frequency;
}
#else
#include <time.h>

#ifndef CLOCK_MONOTONIC_COARSE
#define CLOCK_MONOTONIC_COARSE CLOCK_MONOTONIC
#endif

/* The coarse clock lags by milliseconds, but is fast enough to read for every tile. */
static inline double get_monotonic_seconds(int is_coarse) {
    struct timespec timestamp;
    clock_gettime(is_coarse ? CLOCK_MONOTONIC_COARSE : CLOCK_MONOTONIC, &timestamp);
    return timestamp.tv_sec + 1e-9 * timestamp.tv_nsec;
}
#endif

#ifdef __x86_64__
#define HAS_X86_BUILDS
/* __builtin_cpu_supports is avoided because Clang does not link its library on Windows. */
#include <cpuid.h>

/* The bits of XCR0 for the registers that the operating system must save. */
enum { YMM_STATE = 0x06, ZMM_STATE = 0xe6 };
enum { MXCSR_FLUSH_TO_ZERO = 0x8000 };

/* Return whether the CPU has the CPUID leaf 7 bits `extensions`, and XCR0 has the bits `state`. */
static inline int supports_extensions(unsigned extensions, unsigned state) {
    const unsigned required_features = bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C;
    unsigned eax, ebx, ecx, edx;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || (ecx & required_features) != required_features)
        return 0;
    __asm__ volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
    if ((eax & state) != state) return 0;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (ebx & extensions) == extensions;
}
static inline int supports_avx2(void) { return supports_extensions(bit_AVX2, YMM_STATE); }
static inline int supports_avx512(void) {
    return supports_extensions(bit_AVX2 | bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL,
                               ZMM_STATE);
}
static inline int supports_vnni(void) {
    unsigned eax, ebx, ecx, edx;
    return supports_avx512() && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
           ecx & bit_AVX512VNNI;
}

/* Denormals are slow on x86, and products of small probabilities produce many of them.
   Set the flush-to-zero flag, and return the previous value of MXCSR. */
static inline unsigned flush_denormals(void) {
    unsigned saved_state = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(saved_state | MXCSR_FLUSH_TO_ZERO);
    return saved_state;
}
static inline void restore_denormals(unsigned saved_state) { __builtin_ia32_ldmxcsr(saved_state); }
#else
static inline unsigned flush_denormals(void) { return 0; }
static inline void restore_denormals(unsigned saved_state) { (void)saved_state; }
#endif

#endif
