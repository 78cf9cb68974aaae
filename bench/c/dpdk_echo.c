/* The echo job on DPDK's mlx5 driver: poll, validate, swap the addresses in place,
 * send. A swap keeps both checksums, so it asks for no offload.
 * Usage: dpdk_echo SCRIPT vector|scalar prefetch|plain. The fastest counts. */
#include "dpdk.h"

#include "card.h"
#include "sent.h"

enum { SEND_RING = 1024 };

static struct mlx5_rxq_data *rxq;
static struct mlx5_txq_data *txq;
static uint16_t (*receive)(void *, struct rte_mbuf **, uint16_t);
static int prefetching;
static uint16_t last_burst;

/* Makes the checks of dpdk_rx.c. */
static inline int is_ours(const struct rte_mbuf *m, const uint8_t *f)
{
	const uint64_t sums = RTE_MBUF_F_RX_IP_CKSUM_GOOD | RTE_MBUF_F_RX_L4_CKSUM_GOOD;
	uint32_t end = 14 + be16toh(load16(f + 16)), udp_len = be16toh(load16(f + 38));
	if (unlikely((m->ol_flags & sums) != sums || (load32(f + 12) & 0xffffff) != 0x450008 || (load32(f + 20) & 0xff00ff3f) != 17 << 24))
		return 0;
	return udp_len >= 8 && 34 + udp_len == end && end <= m->data_len && load16(f + 36) == htobe16(FIRST_PORT);
}

static inline void swap(uint8_t *a, size_t size)
{
	uint8_t first[6], second[6];
	memcpy(first, a, size), memcpy(second, a + size, size);
	memcpy(a, second, size), memcpy(a + size, first, size);
}

static __attribute__((noinline)) void poll_once(void)
{
	struct rte_mbuf *m[BURST];
	int n = receive(rxq, m, BURST);
	if (prefetching)
		for (int i = 0; i < n; i++)
			rte_prefetch0(rte_pktmbuf_mtod(m[i], void *));
	for (int i = 0; i < n; i++) {
		uint8_t *f = rte_pktmbuf_mtod(m[i], uint8_t *);
		need(is_ours(m[i], f), "accept a packet");
		swap(f, 6), swap(f + 26, 4), swap(f + 34, 2);
	}
	last_burst = txq->wqe_ci;
	digest += mlx5_tx_burst_sc_empw(txq, m, n);
	dpdk_complete(txq);
}

static int64_t lap(void)
{
	int64_t took = card_lap(poll_once);
	dpdk_sent(txq, &last_burst, digest_frame);
	return took;
}

int main(int argc, char **argv)
{
	if (argc != 4)
		return 2;
	card_load(argv[1]);
	receive = strcmp(argv[2], "vector") ? mlx5_rx_burst : mlx5_rx_burst_vec;
	prefetching = !strcmp(argv[3], "prefetch");
	dpdk_start();
	rxq = dpdk_rxq(dpdk_pool("frames", script.ring + SEND_RING), script.ring);
	txq = dpdk_txq(SEND_RING);
	card_attach(rxq->cqes, rxq->wqes, rxq->rq_db);
	return serve(lap, &digest);
}
