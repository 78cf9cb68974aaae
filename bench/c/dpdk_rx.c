/* The receive job on DPDK's mlx5 driver: poll, validate, dispatch, free.
 * Usage: dpdk_rx SCRIPT vector|scalar prefetch|plain. The fastest counts. */
#include "dpdk.h"

#include "card.h"

enum { HEADERS = 42 };

struct flow {
	void (*handler)(struct rte_mbuf **, int);
	uint64_t packets, bytes;
};

static struct mlx5_rxq_data *rxq;
static uint16_t (*receive)(void *, struct rte_mbuf **, uint16_t);
static int prefetching;
static uint16_t flow_by_port[65536]; /* indexed in network order; 0 for none */
static struct flow flows[1 + MOST_FLOWS];
static uint64_t digest, dropped;

static inline uint32_t payload_size(const uint8_t *f) { return be16toh(load16(f + 38)) - 8; }

static __attribute__((noinline)) void handle(struct rte_mbuf **m, int n)
{
	uint64_t sum = 0;
	for (int i = 0; i < n; i++) {
		const uint8_t *f = rte_pktmbuf_mtod(m[i], uint8_t *);
		uint32_t size = payload_size(f);
		sum += size + (size ? f[HEADERS] : 0);
	}
	digest += sum;
}

/* Makes the checks of rx.c, and returns the packet's flow. */
static inline uint16_t validate(const struct rte_mbuf *m, const uint8_t *f)
{
	const uint64_t sums = RTE_MBUF_F_RX_IP_CKSUM_GOOD | RTE_MBUF_F_RX_L4_CKSUM_GOOD;
	uint32_t end = 14 + be16toh(load16(f + 16)), udp_len = be16toh(load16(f + 38));
	if (unlikely((m->ol_flags & sums) != sums || (load32(f + 12) & 0xffffff) != 0x450008 || (load32(f + 20) & 0xff00ff3f) != 17 << 24))
		return 0;
	if (unlikely(udp_len < 8 || 34 + udp_len != end || end > m->data_len))
		return 0;
	return flow_by_port[load16(f + 36)];
}

static inline void deliver(uint16_t id, struct rte_mbuf **m, int n, uint64_t bytes)
{
	if (unlikely(!id)) {
		dropped += n;
		return;
	}
	flows[id].handler(m, n);
	flows[id].packets += n, flows[id].bytes += bytes;
}

static __attribute__((noinline)) void poll_once(void)
{
	struct rte_mbuf *m[BURST];
	int n = receive(rxq, m, BURST), first = 0;
	if (!n)
		return;
	if (prefetching)
		for (int i = 0; i < n; i++)
			rte_prefetch0(rte_pktmbuf_mtod(m[i], void *));
	uint16_t run = 0;
	uint64_t bytes = 0;
	for (int i = 0; i < n; i++) {
		const uint8_t *f = rte_pktmbuf_mtod(m[i], uint8_t *);
		uint16_t id = validate(m[i], f);
		if (id != run && i > first) {
			deliver(run, m + first, i - first, bytes);
			first = i, bytes = 0;
		}
		run = id, bytes += payload_size(f);
	}
	deliver(run, m + first, n - first, bytes);
	rte_mempool_put_bulk(rxq->mp, (void **)m, n);
}

static int64_t lap(void) { return card_lap(poll_once); }

int main(int argc, char **argv)
{
	if (argc != 4)
		return 2;
	card_load(argv[1]);
	receive = strcmp(argv[2], "vector") ? mlx5_rx_burst : mlx5_rx_burst_vec;
	prefetching = !strcmp(argv[3], "prefetch");
	dpdk_start();
	rxq = dpdk_rxq(dpdk_pool("frames", script.ring), script.ring);
	card_attach(rxq->cqes, rxq->wqes, rxq->rq_db);
	for (uint32_t i = 0; i < script.flows; i++) {
		flow_by_port[htobe16(FIRST_PORT + i)] = 1 + i;
		flows[1 + i].handler = handle;
	}
	return serve(lap, &digest);
}
