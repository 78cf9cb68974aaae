/* Sets up queues of DPDK's own mlx5 driver in plain memory, with no card. The
 * driver's burst functions, as Debian built them, then run on those. */
#pragma once
#include <sched.h>

#include <mlx5_rx.h>
#include <mlx5_rxtx.h>
#include <mlx5_rxtx_vec.h>
#include <mlx5_tx.h>

#include "common.h"

static void need(int holds, const char *what)
{
	if (!holds)
		fprintf(stderr, "DPDK could not %s: %s\n", what, rte_strerror(rte_errno)), exit(1);
}

/* Starts DPDK on the CPU that the process is pinned to. */
static void dpdk_start(void)
{
	char cores[16];
	snprintf(cores, sizeof cores, "0@%d", sched_getcpu());
	char *args[] = {"peer", "--no-huge", "--no-pci", "--no-shconf", "--no-telemetry", "-m", "64", "--log-level", "error", "--lcores", cores};
	need(rte_eal_init(RTE_DIM(args), args) >= 0, "start");
	mlx5_set_ptype_table();
	mlx5_set_cksum_table();
	mlx5_set_swp_types_table();
}

/* Returns a pool on transparent huge pages, as our frames are, with the largest
 * cache that DPDK allows. */
static struct rte_mempool *dpdk_pool(const char *name, unsigned mbufs)
{
	struct rte_pktmbuf_pool_private private = {.mbuf_data_room_size = RTE_MBUF_DEFAULT_BUF_SIZE};
	mbufs += 2 * RTE_MEMPOOL_CACHE_MAX_SIZE;
	struct rte_mempool *pool = rte_mempool_create_empty(name, mbufs, sizeof(struct rte_mbuf) + RTE_MBUF_DEFAULT_BUF_SIZE,
		RTE_MEMPOOL_CACHE_MAX_SIZE, sizeof private, SOCKET_ID_ANY, RTE_MEMPOOL_F_NO_IOVA_CONTIG);
	need(pool && rte_mempool_set_ops_byname(pool, "ring_sp_sc", NULL) == 0, "make a pool");
	rte_pktmbuf_pool_init(pool, &private);
	size_t size = (size_t)(mbufs + 1) * (pool->header_size + pool->elt_size + pool->trailer_size);
	need(rte_mempool_populate_iova(pool, map(size, 1), RTE_BAD_IOVA, size, NULL, NULL) == (int)mbufs, "fill a pool");
	rte_mempool_obj_iter(pool, rte_pktmbuf_init, NULL);
	return pool;
}

/* One memory key covers everything, which is the driver's fastest case. */
static void register_all_memory(struct mlx5_mr_ctrl *keys)
{
	static uint32_t generation;
	keys->dev_gen_ptr = &generation;
	keys->cache[0] = (struct mr_cache_entry){.start = 0, .end = UINTPTR_MAX, .lkey = 1};
	keys->cache_bh.len = 2;
}

/* Returns a full receive queue, without timestamps, for mlx5_rx_burst_vec or
 * mlx5_rx_burst. Give its cqes, wqes and rq_db to card_attach. */
static inline struct mlx5_rxq_data *dpdk_rxq(struct rte_mempool *pool, unsigned size)
{
	struct mlx5_rxq_data *q = map(sizeof(struct mlx5_rxq_ctrl), 0);
	q->csum = q->rss_hash = 1;
	q->cqe_n = q->elts_n = rte_log2_u32(size);
	q->mp = pool;
	q->byte_mask = UINT32_MAX;
	q->rq_repl_thresh = MLX5_VPMD_RXQ_RPLNSH_THRESH(size);
	q->rq_db = map(4096, 0), q->cq_db = map(4096, 0);
	q->wqes = map(size * sizeof(struct mlx5_wqe_data_seg), 0);
	q->cqes = map((size + MLX5_VPMD_DESCS_PER_LOOP) * sizeof(struct mlx5_cqe), 0);
	register_all_memory(&q->mr_ctrl);

	struct rte_mbuf **posted = calloc(size + MLX5_VPMD_DESCS_PER_LOOP, sizeof *posted);
	need(rte_pktmbuf_alloc_bulk(pool, posted, size) == 0, "fill a receive queue");
	for (unsigned i = 0; i < size; i++)
		posted[i]->pkt_len = posted[i]->data_len = RTE_MBUF_DEFAULT_DATAROOM;
	for (unsigned i = 0; i < MLX5_VPMD_DESCS_PER_LOOP; i++)
		posted[size + i] = &q->fake_mbuf;
	q->elts = (void *)posted;
	q->fake_mbuf.data_off = RTE_PKTMBUF_HEADROOM;
	q->fake_mbuf.nb_segs = 1;
	rte_mbuf_refcnt_set(&q->fake_mbuf, 1);
	memcpy(&q->mbuf_initializer, &q->fake_mbuf.rearm_data, sizeof q->mbuf_initializer);
	mlx5_rxq_initialize(q);
	return q;
}

/* Returns an empty send queue for mlx5_tx_burst_sc_empw, which offloads checksums
 * and puts many packets in one entry. It frees mbufs the fast way. */
static inline struct mlx5_txq_data *dpdk_txq(unsigned size)
{
	struct mlx5_txq_data *q = map(sizeof *q + size * sizeof *q->elts, 0);
	q->elts_n = q->wqe_n = q->cqe_n = rte_log2_u32(size);
	q->elts_s = q->wqe_s = q->cqe_s = size;
	q->elts_m = q->wqe_m = q->cqe_m = size - 1;
	q->wqe_thres = size / MLX5_TX_COMP_THRESH_INLINE_DIV;
	q->wqes = map(size * sizeof *q->wqes, 0), q->wqes_end = q->wqes + size;
	q->cqes = map(size * sizeof *q->cqes, 0), q->fcqs = calloc(size, sizeof *q->fcqs);
	q->qp_db = map(4096, 0), q->cq_db = map(4096, 0);
	q->qp_num_8s = 1 << 8;
	q->db_nc = q->fast_free = 1;
	register_all_memory(&q->mr_ctrl);
	for (unsigned i = 0; i < size; i++)
		q->cqes[i].op_own = MLX5_CQE_INVALIDATE;

	struct mlx5_proc_priv *process = calloc(1, sizeof *process + sizeof *process->uar_table);
	process->uar_table_sz = 1;
	process->uar_table[0].db = map(4096, 0);
	rte_eth_devices[0].process_private = process;
	return q;
}

/* Plays the card: writes every completion that the send queue has asked for. */
static inline void dpdk_complete(struct mlx5_txq_data *q)
{
	for (uint16_t n = q->cq_ci; n != q->cq_pi; n++)
		q->cqes[n & q->cqe_m].wqe_counter = htobe16(q->wqe_ci - 1), q->cqes[n & q->cqe_m].op_own = !!(n & q->cqe_s);
}

/* Plays the card: calls visit with each frame that was posted from entry *from on,
 * and moves that on. The queue must not have lapped it, nor reused those mbufs. */
static inline void dpdk_sent(struct mlx5_txq_data *q, uint16_t *from, void (*visit)(const uint8_t *frame, uint32_t size))
{
	const unsigned per_entry = MLX5_WQE_SIZE / MLX5_WSEG_SIZE, first_pointer = 2;
	const struct mlx5_wqe_dseg *segments = (void *)q->wqes;
	while (*from != q->wqe_ci) {
		unsigned count = be32toh(q->wqes[*from & q->wqe_m].cseg.sq_ds) & 0x3f;
		for (unsigned i = first_pointer; i < count; i++) {
			const struct mlx5_wqe_dseg *s = &segments[(*from * per_entry + i) % (q->wqe_s * per_entry)];
			visit((const uint8_t *)be64toh(s->pbuf), be32toh(s->bcount));
		}
		*from += (count + per_entry - 1) / per_entry;
	}
}
