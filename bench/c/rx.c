/* The receive job in scalar C: poll, validate, dispatch, repost.
 * Usage: rx SCRIPT. Build with and without -DPREFETCH;
 * the faster counts. */
#include "card.h"

struct packet {
	const uint8_t *frame;
	uint64_t stamp;
	uint32_t payload_at;
	uint16_t payload_len, trailer, ip_at, udp_at, flow, encap;
};

struct flow {
	void (*handler)(const struct packet *, int);
	uint64_t packets, bytes;
};

static struct {
	struct cqe *cqes;
	uint8_t **frames;
	volatile uint32_t *cq_record, *rq_record;
	uint32_t size, consumed;
	uint64_t received, dropped;
} q;

static uint16_t flow_by_port[2][65536]; /* indexed in network order */
static struct flow flows[1 + MOST_FLOWS];
static uint64_t digest;

static __attribute__((noinline)) void handle(const struct packet *p, int n)
{
	uint64_t sum = 0;
	for (int i = 0; i < n; i++)
		sum += p[i].payload_len + (p[i].payload_len ? p[i].frame[p[i].payload_at] : 0);
	digest += sum;
}

static inline int header_sum_holds(const uint8_t *ip)
{
	uint64_t sum = (uint64_t)load32(ip) + load32(ip + 4) + load32(ip + 8) + load32(ip + 12) + load32(ip + 16);
	return sum % 0xffff == 0;
}

/* Inlined once for each kind of frame, so that its offsets are constants. */
static inline __attribute__((always_inline)) int describe(struct packet *p, const struct cqe *e, const uint8_t *f, uint32_t ip_at, int in_gre)
{
	const uint8_t *ip = f + ip_at;
	uint32_t size = be32toh(e->byte_count), end = 14 + be16toh(load16(f + 16)), udp_len = be16toh(load16(ip + 24));
	if (in_gre && unlikely(ip[0] != 0x45 || ip_at + be16toh(load16(ip + 2)) != end))
		return 0;
	if (unlikely((load32(ip + 6) & 0xff00ff3f) != 17 << 24 || udp_len < 8 || ip_at + 20 + udp_len != end || end > size))
		return 0;
	uint16_t flow = flow_by_port[in_gre][load16(ip + 22)];
	*p = (struct packet){f, be64toh(e->timestamp), ip_at + 28, udp_len - 8, size - end, ip_at, ip_at + 20, flow, in_gre};
	return flow;
}

static inline int validate(struct packet *p, const struct cqe *e, const uint8_t *f)
{
	if (unlikely((e->valid & 6) != 6 || (load32(f + 12) & 0xffffff) != 0x450008))
		return 0;
	if (!(e->tunnel & 1))
		return describe(p, e, f, 14, 0);
	if (unlikely((load32(f + 20) & 0xff00ff3f) != 47 << 24 || !header_sum_holds(f + 14)))
		return 0;
	uint32_t gre = load32(f + 34);
	if (likely(gre == 0x00080000))
		return describe(p, e, f, 38, 1);
	return gre == 0x00080020 && describe(p, e, f, 42, 1);
}

static __attribute__((noinline)) void poll_once(void)
{
	struct packet batch[64], *out = batch;
	uint32_t slot = q.consumed & (q.size - 1), most = q.size - slot < 64 ? q.size - slot : 64, n, mixed = 0;
	const uint8_t received = 0x20 | !!(q.consumed & q.size);
	const struct cqe *e = q.cqes + slot;
	uint8_t **frames = q.frames + slot;
	uint64_t bytes = 0;
#ifdef PREFETCH
	for (n = 0; n < most && *(volatile uint8_t *)&e[n].op_own == received; n++)
		__builtin_prefetch(frames[n]);
	device_barrier("dmb oshld");
	most = n;
#endif
	for (n = 0; n < most; n++) {
#ifndef PREFETCH
		if (unlikely(*(volatile uint8_t *)&e[n].op_own != received))
			break;
		device_barrier("dmb oshld");
#endif
		if (likely(validate(out, e + n, frames[n]))) {
			bytes += out->payload_len;
			mixed |= out->flow ^ batch[0].flow;
			out++;
		}
	}
	int good = out - batch;
	q.received += n, q.dropped += n - good, q.consumed += n;
	if (likely(good && !mixed)) {
		struct flow *f = &flows[batch[0].flow];
		f->handler(batch, good);
		f->packets += good, f->bytes += bytes;
	} else {
		for (struct packet *p = batch; p < out; p++) {
			flows[p->flow].handler(p, 1);
			flows[p->flow].packets++, flows[p->flow].bytes += p->payload_len;
		}
	}
	device_barrier("dmb osh");
	*q.cq_record = htobe32(q.consumed & 0xffffff);
	device_barrier("dmb osh");
	*q.rq_record = htobe32((q.consumed + q.size) & 0xffff);
}

static int64_t lap(void) { return card_lap(poll_once); }

int main(int argc, char **argv)
{
	if (argc != 2)
		return 2;
	card_load(argv[1]);
	q.size = script.ring;
	uint8_t *pool = map((size_t)q.size * script.stride, 1);
	struct segment *entries = map(q.size * sizeof *entries, 0);
	q.cqes = map(q.size * sizeof *q.cqes, 0), q.frames = malloc(q.size * sizeof *q.frames);
	q.cq_record = map(4096, 0), q.rq_record = map(4096, 0);
	for (uint32_t i = 0; i < q.size; i++) {
		q.frames[i] = pool + (size_t)i * script.stride;
		entries[i].addr = htobe64((uintptr_t)q.frames[i]);
	}
	*q.rq_record = htobe32(q.size);
	card_attach(q.cqes, entries, q.rq_record);
	for (uint32_t i = 0; i < script.flows; i++) {
		flow_by_port[0][htobe16(FIRST_PORT + i)] = flow_by_port[1][htobe16(FIRST_PORT + i)] = 1 + i;
		flows[1 + i].handler = handle;
	}
	return serve(lap, &digest);
}
