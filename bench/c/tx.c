/* The send job in C, with one 64-byte entry a packet, as fd_mlx5 has it: headers,
 * payload, post, complete. One doorbell and one completion serve each batch.
 * Usage: tx RING STRIDE PAYLOAD_SIZE HEADERS_IN_HEX */
#include "sent.h"

struct wqe {
	uint32_t index_opcode, queue_segments, flags, unused0;
	uint32_t unused1, checksums, unused2[2];
	uint32_t byte_count, lkey;
	uint64_t addr, unused3[2];
};

static struct {
	struct wqe *wqes;
	struct cqe *cqes;
	uint8_t *frames;
	volatile uint32_t *sq_record, *cq_record;
	volatile uint64_t *doorbell;
	uint32_t size, stride, posted, done, consumed, number, lkey;
	uint64_t sent;
} q;

static uint8_t headers[48];
static struct payload *lap_payloads;
static uint32_t completed;

static __attribute__((noinline)) void send_batch(const struct payload *p, int n)
{
	const uint32_t mask = q.size - 1, stride = q.stride, queue = htobe32(q.number << 8 | 3), lkey = htobe32(q.lkey);
	struct wqe *const wqes = q.wqes, *w = 0;
	uint8_t *const frames = q.frames;
	const uint32_t pseudo_sum = be16toh(load16(headers + 40)); /* for no payload */
	uint32_t at = q.posted;
	if (unlikely(at + n - q.done > q.size))
		abort();
	for (int i = 0; i < n; i++, at++) {
		const uint8_t *data = p[i].data;
		size_t size = p[i].size;
		uint8_t *f = frames + (size_t)(at & mask) * stride;
		uint32_t sum = pseudo_sum + size;
		memcpy(f, headers, sizeof headers);
		store16(f + 16, 28 + size), store16(f + 38, 8 + size), store16(f + 40, sum + (sum >> 16));
		if (likely(size - 16 <= 16))
			memcpy(f + HEADERS, data, 16), memcpy(f + HEADERS + size - 16, data + size - 16, 16);
		else
			memcpy(f + HEADERS, data, size);
		w = &wqes[at & mask]; /* the unused fields stay zero from lap to lap */
		w->index_opcode = htobe32((at & 0xffff) << 8 | 0x0a), w->queue_segments = queue, w->flags = 0, w->checksums = 0xc0;
		w->byte_count = htobe32(HEADERS + size), w->lkey = lkey, w->addr = htobe64((uintptr_t)f);
	}
	w->flags = htobe32(8);
	q.posted = at;
	device_barrier("dmb osh");
	*q.sq_record = htobe32(at & 0xffff);
	device_barrier("dsb st");
	*q.doorbell = load64((uint8_t *)w);
}

static __attribute__((noinline)) void reap(void)
{
	for (struct cqe *e; e = &q.cqes[q.consumed & (q.size - 1)], *(volatile uint8_t *)&e->op_own == !!(q.consumed & q.size); q.consumed++) {
		device_barrier("dmb oshld");
		uint16_t n = be16toh(e->wqe_counter) + 1 - q.done;
		q.done += n, q.sent += n;
	}
	device_barrier("dmb osh");
	*q.cq_record = htobe32(q.consumed & 0xffffff);
}

/* Plays the card: completes the entry that the doorbell names. */
static inline void complete(void)
{
	struct cqe *e = &q.cqes[completed & (q.size - 1)];
	e->wqe_counter = *q.doorbell >> 8, e->op_own = !!(completed++ & q.size);
}

static int64_t lap(void)
{
	uint64_t before = q.sent;
	int64_t start = now();
	for (uint32_t i = 0; i < SENDS_PER_LAP; i += BATCH)
		send_batch(lap_payloads + i, BATCH), complete(), reap();
	int64_t took = now() - start;
	digest += q.sent - before;
	for (uint32_t at = q.posted - BATCH; at != q.posted; at++) {
		const struct wqe *w = &q.wqes[at & (q.size - 1)];
		digest_frame((const uint8_t *)be64toh(w->addr), be32toh(w->byte_count));
	}
	return took;
}

int main(int argc, char **argv)
{
	if (argc != 5)
		return 2;
	lap_payloads = payloads(atoi(argv[3]));
	q.size = atoi(argv[1]), q.stride = atoi(argv[2]), q.number = getpid(), q.lkey = getppid();
	read_headers(headers, argv[4]);
	q.frames = map((size_t)q.size * q.stride, 1), q.wqes = map(q.size * sizeof *q.wqes, 0), q.cqes = map(q.size * sizeof *q.cqes, 0);
	q.sq_record = map(4096, 0), q.cq_record = map(4096, 0), q.doorbell = map(4096, 0);
	for (uint32_t i = 0; i < q.size; i++)
		q.cqes[i].op_own = 0xf0;
	return serve(lap, &digest);
}
