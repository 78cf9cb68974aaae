/* The forwarding job on DPDK's mlx5 driver: poll, validate, give each packet new
 * MAC addresses, a new destination and a new TTL in place, and send it. The card is
 * asked for both checksums. Copies other than the last go into new mbufs.
 * Usage: dpdk_forward SCRIPT vector|scalar prefetch|plain ADDRESS OWN_MAC NEXT_MAC,
 * built with COPIES and MEMBERS defined. The fastest counts. */
#include "dpdk.h"

#include <arpa/inet.h>

#include "card.h"
#include "sent.h"

enum { SEND_RING = 1024, CACHED_OWNERS = 4096 };

struct destination {
	uint8_t macs[12];
	uint32_t address;
	uint16_t port;
	uint64_t seed, packets;
};

static struct mlx5_rxq_data *rxq;
static struct mlx5_txq_data *txq;
static uint16_t (*receive)(void *, struct rte_mbuf **, uint16_t);
static int prefetching;
static uint16_t last_burst;
static struct destination destinations[COPIES][MEMBERS];

/* Makes the checks of dpdk_rx.c. */
static inline int is_ours(const struct rte_mbuf *m, const uint8_t *f)
{
	const uint64_t sums = RTE_MBUF_F_RX_IP_CKSUM_GOOD | RTE_MBUF_F_RX_L4_CKSUM_GOOD;
	uint32_t end = 14 + be16toh(load16(f + 16)), udp_len = be16toh(load16(f + 38));
	if (unlikely((m->ol_flags & sums) != sums || (load32(f + 12) & 0xffffff) != 0x450008 || (load32(f + 20) & 0xff00ff3f) != 17 << 24))
		return 0;
	return udp_len >= 8 && 34 + udp_len == end && end <= m->data_len && load16(f + 36) == htobe16(FIRST_PORT);
}

static inline uint64_t mix(uint64_t x)
{
	x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
	x = (x ^ x >> 27) * 0x94d049bb133111eb;
	return x ^ x >> 31;
}

/* The rendezvous hash of a udp output's pool, behind a cache of the same size. */
static inline struct destination *choose(int copy, uint32_t source)
{
	static struct {
		uint32_t source, member;
	} cache[COPIES][CACHED_OWNERS];
	struct destination *pool = destinations[copy];
	if (MEMBERS == 1)
		return pool;
	typeof(&cache[0][0]) entry = &cache[copy][be32toh(source) * 0x9e3779b1u >> 20];
	if (unlikely(entry->source != source)) {
		uint64_t key = mix(0xffffull << 32 | be32toh(source)), highest = 0;
		for (int i = 0; i < MEMBERS; i++)
			if (mix(key ^ pool[i].seed) > highest)
				highest = mix(key ^ pool[i].seed), entry->member = i;
		entry->source = source;
	}
	return &pool[entry->member];
}

static inline void rewrite(struct rte_mbuf *m, uint8_t *f, int copy)
{
	struct destination *d = choose(copy, load32(f + 26));
	memcpy(f, d->macs, sizeof d->macs);
	f[22] = 64;
	memcpy(f + 30, &d->address, 4), memcpy(f + 36, &d->port, 2);
	m->ol_flags = RTE_MBUF_F_TX_IPV4 | RTE_MBUF_F_TX_IP_CKSUM | RTE_MBUF_F_TX_UDP_CKSUM;
	d->packets++;
}

static __attribute__((noinline)) void poll_once(void)
{
	struct rte_mbuf *out[COPIES * BURST], **m = out + (COPIES - 1) * BURST;
	int n = receive(rxq, m, BURST), copies = (COPIES - 1) * n;
	struct rte_mbuf **fresh = m - copies;
	if (prefetching)
		for (int i = 0; i < n; i++)
			rte_prefetch0(rte_pktmbuf_mtod(m[i], void *));
	if (COPIES > 1)
		need(rte_pktmbuf_alloc_bulk(rxq->mp, fresh, copies) == 0, "allocate mbufs");
	for (int i = 0; i < n; i++) {
		uint8_t *f = rte_pktmbuf_mtod(m[i], uint8_t *);
		need(is_ours(m[i], f), "accept a packet");
		for (int copy = 1; copy < COPIES; copy++) {
			struct rte_mbuf *c = fresh[(copy - 1) * n + i];
			uint8_t *to = rte_pktmbuf_mtod(c, uint8_t *);
			c->pkt_len = c->data_len = m[i]->data_len;
			rte_memcpy(to, f, c->data_len);
			rewrite(c, to, copy);
		}
		rewrite(m[i], f, 0);
	}
	last_burst = txq->wqe_ci;
	digest += mlx5_tx_burst_sc_empw(txq, fresh, copies + n);
	dpdk_complete(txq);
}

static int64_t lap(void)
{
	int64_t took = card_lap(poll_once);
	dpdk_sent(txq, &last_burst, digest_frame);
	return took;
}

/* FNV-1a of a destination's text. */
static uint64_t seed_of(const char *address, int port)
{
	char text[32];
	uint64_t hash = 0xcbf29ce484222325;
	snprintf(text, sizeof text, "%s:%d", address, port);
	for (const char *c = text; *c; c++)
		hash = (hash ^ *c) * 0x100000001b3;
	return hash;
}

int main(int argc, char **argv)
{
	if (argc != 7)
		return 2;
	card_load(argv[1]);
	receive = strcmp(argv[2], "vector") ? mlx5_rx_burst : mlx5_rx_burst_vec;
	prefetching = !strcmp(argv[3], "prefetch");
	for (int n = 0; n < COPIES * MEMBERS; n++) {
		struct destination *d = &destinations[n / MEMBERS][n % MEMBERS];
		for (int i = 0; i < 6; i++)
			d->macs[i] = strtol(argv[6] + 3 * i, NULL, 16), d->macs[6 + i] = strtol(argv[5] + 3 * i, NULL, 16);
		d->address = inet_addr(argv[4]), d->port = htobe16(FIRST_PORT + n);
		d->seed = seed_of(argv[4], FIRST_PORT + n);
	}
	dpdk_start();
	rxq = dpdk_rxq(dpdk_pool("frames", script.ring + SEND_RING + COPIES * BURST), script.ring);
	txq = dpdk_txq(SEND_RING);
	card_attach(rxq->cqes, rxq->wqes, rxq->rq_db);
	return serve(lap, &digest);
}
