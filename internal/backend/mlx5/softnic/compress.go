package softnic

import (
	"bytes"

	"golang.org/x/sys/unix"
)

const (
	// From enum mlx5_ib_cqe_comp_res_format.
	miniHash, miniChecksum, miniStrideIndex = 1, 2, 4

	formatCompressed = 3 << 2
	miniSize         = 8
	minisPerSlot     = cqeSize / miniSize
	usualBlock       = 64
)

// A compressor holds a completion queue's open block.
type compressor struct {
	format       uint8
	blocks       int // closed so far
	draft, first [cqeSize]byte
	minis        [][miniSize]byte
}

// compressor follows create_cq_user. It returns nil if none was asked for.
func (r *request) compressor(size uint32) (*compressor, error) {
	enabled, format := r.driverIn[20], r.driverIn[21]
	r.tolerate(enabled > 1 || enabled == 0 && format != 0, "unknown or unused compression fields are set")
	switch {
	case enabled != 1:
		return nil, nil
	case r.card.cfg.NoCompression || format == miniStrideIndex:
		return nil, refuse(unix.EOPNOTSUPP, "this card does not compress completions to format %d", format)
	case format != miniHash && format != miniChecksum:
		return nil, refuse(unix.EINVAL, "compression format %d", format)
	}
	return &compressor{format: format, minis: make([][miniSize]byte, 0, size)}, r.card.refusal(CreateCompressedCQ)
}

// nextReceived is next for a packet or a filler, which commitReceived must follow.
func (q *completionQueue) nextReceived() *[cqeSize]byte {
	if q.compressor == nil || q.broken {
		return q.next()
	}
	q.draft = [cqeSize]byte{}
	return &q.draft
}

func (q *completionQueue) commitReceived(e *[cqeSize]byte, counter uint16) {
	if q.compressor == nil {
		q.commit(e, opcodeReceived<<4, counter)
		return
	}
	if len(q.minis) > 0 && !alike(&q.first, e) {
		q.closeBlock()
	}
	if len(q.minis) == 0 {
		q.first = *e
		be.PutUint16(q.first[60:], counter)
	}
	var mini [miniSize]byte // struct mlx5_mini_cqe8
	if copy(mini[4:], e[44:48]); q.format == miniHash {
		copy(mini[:4], e[12:])
	}
	want := usualBlock
	if sizes := q.context.card.cfg.BlockSizes; len(sizes) > 0 {
		want = sizes[q.blocks%len(sizes)]
	}
	q.minis = append(q.minis, mini)
	if len(q.minis) >= min(want, cap(q.minis)) {
		q.closeBlock()
	}
}

// alike compares all that mlx5e_decompress_cqe takes from the title, which is
// all but the hash, the byte count and the time.
func alike(a, b *[cqeSize]byte) bool {
	return bytes.Equal(a[:12], b[:12]) && bytes.Equal(a[16:44], b[16:44]) && bytes.Equal(a[56:60], b[56:60])
}

// closeBlock writes what mlx5e_decompress_cqes_start reads: a title, then arrays
// in slots 1, 8, 16 and so on, around the ring's end if need be. The block's
// other slots keep what they held. A lone completion stays whole.
func (q *completionQueue) closeBlock() {
	if q.compressor == nil || len(q.minis) == 0 {
		return
	}
	minis, n := q.minis, uint32(len(q.minis))
	q.minis = q.minis[:0]
	q.blocks++
	if !q.reserve(n) {
		return
	}
	title, kind := q.slot(0), uint8(opcodeReceived<<4)
	copy(title[:60], q.first[:])
	if n > 1 {
		array := q.slot(1)
		for i := range n {
			if i > 0 && i%minisPerSlot == 0 {
				array = q.slot(i)
			}
			copy(array[i%minisPerSlot*miniSize:], minis[i][:])
		}
		be.PutUint32(title[44:], n)
		kind |= formatCompressed
		q.context.card.stats.Compressed += uint64(n)
	}
	q.commitSlots(title, kind, be.Uint16(q.first[60:]), n)
}

// CloseBlocks writes the completions that wait to be compressed.
func (c *Card) CloseBlocks() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, ctx := range c.contexts {
		for _, u := range ctx.uars {
			for _, q := range u.cqs {
				q.closeBlock()
			}
		}
	}
}
