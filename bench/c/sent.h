/* What the peers that send share: their payloads, and the digest of their frames. */
#pragma once
#include "common.h"

enum { BATCH = 64, HEADERS = 42, SENDS_PER_LAP = 4096, SMALLEST = 18, LARGEST = 127 };

struct payload {
	const uint8_t *data;
	size_t size;
};

static uint64_t digest;

static inline void store16(uint8_t *p, uint16_t v) { v = htobe16(v), memcpy(p, &v, 2); }

/* Leaves out the checksums, and the fields of IP that an answer may choose. */
static void digest_frame(const uint8_t *frame, uint32_t size)
{
	for (uint32_t i = 0; i < size; i++)
		if (i < 14 || i == 16 || i == 17 || (i >= 26 && i != 40 && i != 41))
			digest += (uint64_t)(i + 1) * frame[i];
}

/* Returns a lap's payloads. A size of 0 mixes them. */
static inline struct payload *payloads(size_t size)
{
	size_t room = size > LARGEST ? size : LARGEST;
	uint8_t *data = malloc(BATCH * room);
	for (size_t i = 0; i < BATCH * room; i++)
		data[i] = i % 251;
	struct payload *p = calloc(SENDS_PER_LAP, sizeof *p);
	for (uint32_t i = 0, random = 1; i < SENDS_PER_LAP; i++) {
		random = random * 1664525 + 1013904223;
		p[i] = (struct payload){data + i % BATCH * room, size ? size : SMALLEST + (random >> 16) % (LARGEST - SMALLEST + 1)};
	}
	return p;
}

static inline void read_headers(uint8_t *headers, const char *hex)
{
	for (int i = 0; i < HEADERS; i++)
		sscanf(hex + 2 * i, "%2hhx", &headers[i]);
}
