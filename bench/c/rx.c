/* The receive job in scalar C: poll, validate, dispatch, repost.
 * Usage: rx RING STRIDE BURST FRAME_IN_HEX. Build with and without -DPREFETCH;
 * the faster counts. */
#include "common.h"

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
static struct flow flows[2];
static uint64_t digest;
static int burst, frame_size, tunnelled;
static uint8_t frame[2048];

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

static inline void complete(uint32_t first, uint32_t n)
{
	for (uint32_t i = first; i != first + n; i++)
		q.cqes[i & (q.size - 1)].op_own = 0x20 | !!(i & q.size);
}

/* Plays the card, untimed, and then times one lap of the ring. With small
 * bursts, handing over each burst's owner bits has to be inside the timing. */
static int64_t lap(void)
{
	uint32_t first = q.consumed;
	for (uint32_t i = 0; i < q.size; i++) {
		memcpy(q.frames[i], frame, frame_size);
		q.cqes[i].tunnel = tunnelled, q.cqes[i].valid = 7, q.cqes[i].byte_count = htobe32(frame_size), q.cqes[i].timestamp = i;
	}
	if (burst == 64)
		complete(first, q.size);
	int64_t start = now();
	for (uint32_t i = 0; i < q.size; i += burst) {
		if (burst < 64)
			complete(first + i, burst);
		poll_once();
	}
	return now() - start;
}

int main(int argc, char **argv)
{
	if (argc != 5)
		return 2;
	size_t stride = atoi(argv[2]);
	q.size = atoi(argv[1]), burst = atoi(argv[3]);
	while (sscanf(argv[4] + 2 * frame_size, "%2hhx", &frame[frame_size]) == 1)
		frame_size++;
	tunnelled = frame[23] == 47;
	uint8_t *pool = map(q.size * stride, 1);
	q.cqes = map(q.size * sizeof *q.cqes, 0), q.frames = malloc(q.size * sizeof *q.frames);
	q.cq_record = map(4096, 0), q.rq_record = map(4096, 0);
	for (uint32_t i = 0; i < q.size; i++)
		q.frames[i] = pool + i * stride, q.cqes[i].op_own = 0xf0;
	flow_by_port[tunnelled][htobe16(9000)] = 1;
	flows[1].handler = handle;
	return serve(lap, &digest);
}
