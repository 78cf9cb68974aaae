package softnic

import "golang.org/x/sys/unix"

// From the kernel's mlx5_ib.h, for a card with the extended range.
const (
	minLogStride, maxLogStride   = 6, 13
	minLogStrides, maxLogStrides = 3, 16

	fillerBit = 1 << 31
)

// In a striding queue an entry is an unused link and one large buffer, of which
// each frame takes whole strides.
type striding struct {
	strides, strideSize int // 0 in a plain queue
	shift               int // bytes left free before each frame
	used                int // strides of the entry at the head
}

// striding follows prepare_user_rq.
func (r *request) striding() (striding, error) {
	const asked = 1
	in := r.driverIn
	logSize, logCount := in.u32(36), in.u32(40)
	switch {
	case in.u32(32) == 0:
		return striding{}, nil
	case in.u32(32) != asked || r.card.cfg.NoStriding:
		return striding{}, refuse(unix.EOPNOTSUPP, "comp_mask %#x", in.u32(32))
	case logSize < minLogStride || logSize > maxLogStride || logCount < minLogStrides || logCount > maxLogStrides:
		return striding{}, refuse(unix.EINVAL, "2^%d strides of 2^%d bytes", logCount, logSize)
	}
	return striding{strides: 1 << logCount, strideSize: 1 << logSize, shift: int(bit(in.u32(44) != 0, 2))}, r.card.refusal(CreateStridingWQ)
}

func (s *striding) entrySize() int {
	if s.strides > 0 {
		return 2 * segmentSize
	}
	return segmentSize
}

func (s *striding) stridesFor(size int) int {
	return (s.shift + size + s.strideSize - 1) / s.strideSize
}

// hasRoom reports whether a frame has an entry, once a filler has used up the
// end of one that is too short.
func (q *workQueue) hasRoom(size int) bool {
	if !q.hasEntry() {
		return false
	}
	if q.used == 0 || q.used+q.stridesFor(size) <= q.strides {
		return true
	}
	q.cq.context.card.stats.Fillers++
	if e := q.cq.nextReceived(); e != nil {
		if q.cq.compressor != nil && len(q.cq.minis) > 0 { // it joins the block, as mlx5e allows for
			*e = q.cq.first
		}
		q.completeStrides(e, q.strides-q.used, fillerBit)
	}
	return !q.cq.broken && q.hasEntry()
}

// completeStrides fills in what mlx5e_handle_rx_cqe_mpwrq reads.
func (q *workQueue) completeStrides(e *[cqeSize]byte, strides int, rest uint32) {
	be.PutUint16(e[2:], q.head)
	be.PutUint32(e[44:], uint32(strides)<<16|rest)
	q.cq.commitReceived(e, uint16(q.used))
	q.used += strides
	if q.used == q.strides {
		q.advance()
	}
}
