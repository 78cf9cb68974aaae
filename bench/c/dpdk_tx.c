/* The send job on DPDK's mlx5 driver: allocate, write headers and payload, send.
 * COPY is memcpy or rte_memcpy; the faster counts.
 * Usage: dpdk_tx RING UNUSED PAYLOAD_SIZE HEADERS_IN_HEX */
#include "dpdk.h"

#include "sent.h"

static struct mlx5_txq_data *txq;
static struct rte_mempool *pool;
static uint8_t headers[48];
static struct payload *lap_payloads;

/* The card needs no pseudo-header sum, and freed mbufs need no resetting. */
static __attribute__((noinline)) int send_batch(const struct payload *p)
{
	struct rte_mbuf *m[BATCH];
	need(rte_mempool_get_bulk(pool, (void **)m, BATCH) == 0, "allocate");
	for (int i = 0; i < BATCH; i++) {
		uint8_t *f = rte_pktmbuf_mtod(m[i], uint8_t *);
		size_t size = p[i].size;
		memcpy(f, headers, sizeof headers);
		store16(f + 16, 28 + size), store16(f + 38, 8 + size);
		COPY(f + HEADERS, p[i].data, size);
		m[i]->pkt_len = m[i]->data_len = HEADERS + size;
		m[i]->ol_flags = RTE_MBUF_F_TX_IPV4 | RTE_MBUF_F_TX_IP_CKSUM | RTE_MBUF_F_TX_UDP_CKSUM;
	}
	return mlx5_tx_burst_sc_empw(txq, m, BATCH);
}

static int64_t lap(void)
{
	uint16_t last = 0;
	int64_t start = now();
	for (int i = 0; i < SENDS_PER_LAP; i += BATCH) {
		last = txq->wqe_ci;
		digest += send_batch(lap_payloads + i);
		dpdk_complete(txq);
	}
	int64_t took = now() - start;
	dpdk_sent(txq, &last, digest_frame);
	return took;
}

int main(int argc, char **argv)
{
	if (argc != 5)
		return 2;
	lap_payloads = payloads(atoi(argv[3]));
	read_headers(headers, argv[4]);
	dpdk_start();
	pool = dpdk_pool("frames", atoi(argv[1]));
	txq = dpdk_txq(atoi(argv[1]));
	return serve(lap, &digest);
}
