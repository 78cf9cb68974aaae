/* What the C peers share: memory, time, and the protocol with the Go side. */
#pragma once
#include <endian.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#ifndef likely /* DPDK has them too */
#define likely(x) __builtin_expect(!!(x), 1)
#define unlikely(x) __builtin_expect(!!(x), 0)
#endif
#define barrier() __asm__ volatile("" ::: "memory")

#ifdef __aarch64__
#define device_barrier(kind) __asm__ volatile(kind ::: "memory")
#else
#define device_barrier(kind) barrier()
#endif

struct cqe {
	uint8_t tunnel, unused0[27], valid, unused1[15];
	uint32_t byte_count;
	uint64_t timestamp;
	uint32_t queue;
	uint16_t wqe_counter;
	uint8_t signature, op_own;
};

static inline uint16_t load16(const uint8_t *p) { uint16_t v; memcpy(&v, p, 2); return v; }
static inline uint32_t load32(const uint8_t *p) { uint32_t v; memcpy(&v, p, 4); return v; }
static inline uint64_t load64(const uint8_t *p) { uint64_t v; memcpy(&v, p, 8); return v; }

/* Like the Go side: transparent huge pages for frames, small ones for rings. */
static void *map(size_t size, int huge)
{
	const size_t page = 2 << 20;
	uint8_t *p = mmap(0, size + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (p == MAP_FAILED)
		perror("mmap"), exit(1);
	p += -(uintptr_t)p % page;
	madvise(p, size, huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
	return p;
}

/* These two are package cache's Evict and Wait. */
static inline void evict(const volatile void *start, size_t size)
{
	for (uintptr_t line = (uintptr_t)start & -64; line < (uintptr_t)start + size; line += 64)
#ifdef __aarch64__
		__asm__ volatile("dc civac, %0" : : "r"(line) : "memory");
#else
		__asm__ volatile("clflushopt (%0)" : : "r"(line) : "memory");
#endif
}

static inline void wait_for_evictions(void)
{
#ifdef __aarch64__
	__asm__ volatile("dsb sy" ::: "memory");
#else
	__asm__ volatile("mfence" ::: "memory");
#endif
}

static inline int64_t now(void)
{
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * 1000000000LL + t.tv_nsec;
}

static int ascending(const void *a, const void *b) { return (*(int64_t *)a > *(int64_t *)b) - (*(int64_t *)a < *(int64_t *)b); }

/* Reads a number of laps, runs them, and writes the median lap's nanoseconds
 * and a digest of the work, until the input ends. */
static int serve(int64_t (*lap)(void), uint64_t *digest)
{
	for (int laps; scanf("%d", &laps) == 1; fflush(stdout)) {
		int64_t times[laps];
		*digest = 0;
		for (int i = 0; i < laps; i++)
			times[i] = lap();
		qsort(times, laps, sizeof *times, ascending);
		printf("%ld %lu\n", times[laps / 2], *digest);
	}
	return 0;
}
