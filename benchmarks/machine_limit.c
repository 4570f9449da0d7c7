// Prints the most that all of an x86 machine's cores do in a second: bytes read, then float32 and integer operations.
#include <immintrin.h>
#include <omp.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#ifdef __AVX512F__
typedef __m512 Floats;
typedef __m512i Ints;
#define OP(name) _mm512_##name
#else
typedef __m256 Floats;
typedef __m256i Ints;
#define OP(name) _mm256_##name
#endif

enum { BYTES = 1 << 30, SUMS = 12, TURNS = 20000000, TRIES = 5 };
static char *memory;

// Some cores read fastest in one stream and others in several. Each returns how much it did.
static inline double read_in(int streams) {
    size_t share = BYTES / omp_get_num_threads(), length = share / streams - 13 * 4096 - 512;
    char *own = memory + share * omp_get_thread_num();
    Ints sum = {0};
    for (size_t at = 0; at < length; at += 64)
        for (int stream = 0; stream < streams; stream++) {
            char *line = own + stream * length + at;
            __builtin_prefetch(line + 1024);
            sum ^= *(Ints *)line;
        }
    asm volatile("" : : "v"(sum));
    return (double)length * streams;
}
static double read_1(void) { return read_in(1); }
static double read_4(void) { return read_in(4); }
static double read_8(void) { return read_in(8); }

static double floats(void) {
    Floats sums[SUMS] = {0}, x = {0};
    for (int turn = 0; turn < TURNS; turn++)
        _Pragma("GCC unroll 12") for (int i = 0; i < SUMS; i++) {
            asm volatile("" : "+v"(x));
            sums[i] = OP(fmadd_ps)(x, x, sums[i]);
            asm volatile("" : "+v"(sums[i]));
        }
    return 2.0 * TURNS * SUMS * sizeof(Floats) / 4;
}

static double integers(void) {
    Ints sums[SUMS] = {0}, x = {0};
    int value_bytes = 1;
    for (int turn = 0; turn < TURNS; turn++)
        _Pragma("GCC unroll 12") for (int i = 0; i < SUMS; i++) {
            asm volatile("" : "+v"(x));
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
            sums[i] = OP(dpbusd_epi32)(sums[i], x, x);
#else
            sums[i] = OP(add_epi32)(sums[i], OP(madd_epi16)(x, x));
            value_bytes = 2;
#endif
            asm volatile("" : "+v"(sums[i]));
        }
    return 2.0 * TURNS * SUMS * sizeof(Ints) / value_bytes;
}

static double best_rate(double (*work)(void), double best) {
    for (int try = 0; try < TRIES; try++) {
        double began = omp_get_wtime(), done = 0;
#pragma omp parallel reduction(+ : done)
        done += work();
        double rate = done / (omp_get_wtime() - began);
        best = rate > best ? rate : best;
    }
    return best;
}

int main(void) {
    memory = mmap(0, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(memory, BYTES, MADV_HUGEPAGE);
    memset(memory, 1, BYTES);
    double bytes = best_rate(read_8, best_rate(read_4, best_rate(read_1, 0)));
    printf("%g %g %g\n", bytes, best_rate(floats, 0), best_rate(integers, 0));
}
