/* The model card's receive side. It plays a script that card.go has made, into
 * whichever queue is attached, as receiveCard there does into ours. */
#pragma once
#include "common.h"

enum { BURST = 64, FIRST_PORT = 9000, MOST_FLOWS = 1024 };
enum { SLOT_COMPLETION, SLOT_MINIS, SLOT_SKIPPED };

struct segment {
	uint32_t byte_count, lkey;
	uint64_t addr;
};

struct script_packet {
	struct cqe slot;
	uint32_t use, size;
	uint8_t *frame;
};

static struct {
	uint32_t ring, stride, burst, flows, cold, packets;
} script;

static struct {
	struct script_packet *packets;
	struct cqe *cqes;
	const volatile struct segment *entries;
	const volatile uint32_t *record;
	uint32_t produced;
} card;

static void read_script(void *to, size_t size, FILE *file)
{
	if (!file || fread(to, size, 1, file) != 1)
		fputs("the script is missing or short\n", stderr), exit(1);
}

static void card_load(const char *name)
{
	FILE *file = fopen(name, "r");
	read_script(&script, sizeof script, file);
	card.packets = calloc(script.packets, sizeof *card.packets);
	for (struct script_packet *p = card.packets; p < card.packets + script.packets; p++) {
		read_script(p, sizeof p->slot + sizeof p->use + sizeof p->size, file);
		p->frame = malloc(p->size);
		read_script(p->frame, p->size, file);
	}
	fclose(file);
}

/* Takes a queue's completions, its receive entries and their doorbell record. */
static void card_attach(volatile void *cqes, const volatile void *entries, const volatile uint32_t *record)
{
	card.cqes = (struct cqe *)cqes, card.entries = entries, card.record = record;
	for (uint32_t i = 0; i < script.ring; i++)
		card.cqes[i].op_own = 0xf0;
}

static inline struct cqe *card_slot(uint32_t n) { return &card.cqes[n & (script.ring - 1)]; }
static inline uint8_t card_owner(uint32_t n) { return !!(n & script.ring); }
static inline uint8_t *card_frame(uint32_t n) { return (uint8_t *)be64toh(card.entries[n & (script.ring - 1)].addr); }

/* Writes a lap. With small bursts it holds the owner bytes back. */
static void card_fill(void)
{
	if ((uint16_t)(be32toh(*card.record) - card.produced) < script.packets)
		fputs("the receive queue has not posted enough entries for a lap\n", stderr), exit(1);
	for (uint32_t i = 0, n = card.produced; i < script.packets; i++, n++) {
		const struct script_packet *p = &card.packets[i];
		struct cqe *e = card_slot(n);
		memcpy(card_frame(n), p->frame, p->size);
		if (p->use != SLOT_SKIPPED)
			*e = p->slot;
		if (p->use == SLOT_COMPLETION)
			e->wqe_counter = htobe16(n), e->op_own |= card_owner(n);
		if (script.burst < BURST)
			e->op_own = 0xf0;
	}
	if (script.cold) {
		for (uint32_t i = 0, n = card.produced; i < script.packets; i++, n++)
			evict(card_frame(n), card.packets[i].size), evict(card_slot(n), sizeof(struct cqe));
		wait_for_evictions();
	}
}

/* Fills the queue, untimed, and times a call of poll for each burst. Handing over
 * a small burst's owner bytes has to be inside the timing. */
static inline int64_t card_lap(void (*poll)(void))
{
	card_fill();
	const uint32_t burst = script.burst, end = card.produced + script.packets;
	int64_t start = now();
	for (uint32_t n = card.produced; n != end; n += burst) {
		if (burst < BURST)
			for (uint32_t i = n; i != n + burst; i++)
				card_slot(i)->op_own = 0x20 | card_owner(i);
		barrier();
		poll();
	}
	int64_t took = now() - start;
	card.produced = end;
	return took;
}
